//! Tables of calls. libfabric's inline functions call through one without looking, so a call that
//! the provider does not have needs a function that returns `-FI_ENOSYS`.

use std::ffi::{c_char, c_int};

/// A table of calls: the functions that exist, and after `refused` the names of the others.
macro_rules! table {
    ($table:ident { $($name:ident: $function:expr),* $(,)? } $(refused $($refused:ident)+)?) => {
        $table {
            size: size_of::<$table>(),
            $($name: Some($function),)*
            $($($refused: $crate::calls::tables::Refusal::REFUSAL,)+)?
        }
    };
}

/// A table of data calls. After `=>` comes the method of `Endpoint` that serves the call, with its
/// arguments and where its flags come from. After `also` come entries that are written out.
macro_rules! data_calls {
    ($table:ident { $(
        $name:ident($($argument:ident: $kind:ty),*) => $serve:ident($input:expr, $flags:expr);
    )* } $(also $($other:ident: $function:expr),+)?) => {{
        $(#[allow(clippy::too_many_arguments)]
        unsafe extern "C" fn $name(handle: *mut fid_ep, $($argument: $kind),*) -> isize {
            use $crate::calls::{arguments::status, object::EndpointObject};

            /// The caller has the domain's lock.
            #[inline(always)]
            unsafe fn serve(object: &EndpointObject, $($argument: $kind),*) -> isize {
                // SAFETY: the contract.
                status(#[inline(always)] || unsafe {
                    let (endpoint, resources) = object.parts();
                    endpoint.$serve($input, $flags, resources)
                }) as isize
            }

            /// Kept apart, since waiting would cost every call registers.
            #[inline(never)]
            unsafe extern "C" fn wait_and_serve(object: &EndpointObject, $($argument: $kind),*) -> isize {
                let _turn = object.domain.lock.wait();
                // SAFETY: the contract.
                unsafe { serve(object, $($argument),*) }
            }

            // SAFETY: the contract.
            unsafe {
                let object = EndpointObject::behind(handle);
                match object.domain.lock.try_enter() {
                    Some(_turn) => serve(object, $($argument),*),
                    None => {
                        std::hint::cold_path();
                        wait_and_serve(object, $($argument),*)
                    }
                }
            }
        })*
        table!($table { $($name: $name,)* $($($other: $function),+)? })
    }};
}

/// A table entry, or what it returns.
pub trait Refusal {
    const REFUSAL: Self;
}

impl Refusal for c_int {
    const REFUSAL: Self = -libc::ENOSYS;
}

impl Refusal for isize {
    const REFUSAL: Self = -libc::ENOSYS as isize;
}

impl Refusal for *const c_char {
    const REFUSAL: Self = c"Function not implemented".as_ptr();
}

/// Covers functions with this many arguments, and with fewer.
macro_rules! refuse_functions {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R: Refusal, $first, $($rest),*> Refusal
            for Option<unsafe extern "C" fn($first, $($rest),*) -> R>
        {
            const REFUSAL: Self = {
                extern "C" fn refuse<R: Refusal, $first, $($rest),*>(_: $first, $(_: $rest),*) -> R {
                    R::REFUSAL
                }
                Some(refuse::<R, $first, $($rest),*>)
            };
        }
        refuse_functions!($($rest)*);
    };
}

refuse_functions!(A B C D E F G H I J K L M N O P);
