//! Calls that the provider does not have. libfabric's inline functions call through a table
//! without looking, so each entry needs a function that returns `-FI_ENOSYS`.

use std::ffi::{c_char, c_int};

/// A table of calls: the functions that exist, and after `refused` the names of the others.
macro_rules! table {
    ($table:ident { $($name:ident: $function:expr),* $(,)? } $(refused $($refused:ident)+)?) => {
        $table {
            size: size_of::<$table>(),
            $($name: Some($function),)*
            $($($refused: $crate::calls::refusal::Refusal::REFUSAL,)+)?
        }
    };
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
