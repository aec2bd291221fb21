//! Opening a shared library and finding its functions.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, OsStr, OsString, c_void},
    fs, mem,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use libloading::os::unix;

use crate::{Error, ErrorKind, Result};

/// A library that stays loaded for good: drivers register with it, and its objects may be leaked.
pub(crate) struct Library {
    handle: *mut c_void,
    path: OsString,
}

impl Library {
    /// Opens the file named by the environment `variable`, or else `soname`. `packages` says how to
    /// install it.
    pub fn open(soname: &str, variable: &str, packages: &str) -> Result<Self> {
        // SAFETY: the call takes no pointer.
        let setuid = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        let chosen = env::var_os(variable).filter(|path| !path.is_empty() && !setuid);
        let advice = match chosen {
            Some(_) => format!("correct or unset {variable}"),
            None => format!("install {packages}"),
        };
        let path = chosen.unwrap_or_else(|| soname.into());
        // SAFETY: this runs the library's initialisers. It is the system's rdma-core, or the one
        // that the user put in its place, as `LD_PRELOAD` could.
        match unsafe { unix::Library::open(Some(&path), unix::RTLD_NOW | unix::RTLD_LOCAL) } {
            Ok(library) => Ok(Self { handle: library.into_raw(), path }),
            Err(cause) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("cannot load {soname}: {cause}; {advice}"),
            )),
        }
    }

    /// A library that something else has loaded.
    pub fn already_loaded(soname: &str) -> Result<Self> {
        // SAFETY: nothing is loaded, so no initialiser runs.
        match unsafe { unix::Library::open(Some(soname), unix::RTLD_NOW | libc::RTLD_NOLOAD) } {
            Ok(library) => Ok(Self { handle: library.into_raw(), path: soname.into() }),
            Err(_) => Err(Error::new(ErrorKind::Unavailable, format!("{soname} is not loaded"))),
        }
    }

    /// The address of `name`, or null. rdma-core keeps older functions with other structure
    /// layouts under the same names, so the version is part of the request.
    pub fn find(&self, name: &CStr, version: &CStr) -> *mut c_void {
        #[cfg(target_env = "gnu")]
        // SAFETY: the handle is never closed, and both strings are terminated.
        return unsafe { libc::dlvsym(self.handle, name.as_ptr(), version.as_ptr()) };
        #[cfg(not(target_env = "gnu"))]
        {
            // musl knows only each name's default version, which is the one that we ask for.
            let _ = version;
            // SAFETY: the handle is never closed, and the string is terminated.
            unsafe { libc::dlsym(self.handle, name.as_ptr()) }
        }
    }

    /// As [`Library::find`], for a function that we cannot do without.
    pub fn require(&self, name: &CStr, version: &CStr) -> Result<*mut c_void> {
        let address = self.find(name, version);
        if address.is_null() {
            let (path, name, version) =
                (self.path.display(), name.to_string_lossy(), version.to_string_lossy());
            let message =
                format!("cannot use {path}: it has no {name}@{version}; update rdma-core");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(address)
    }
}

/// The file of the [`Library`] that has a function at `address`, with links followed.
pub(crate) fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: the structure is plain data. The name is a C string that lasts while its library is
    // loaded, which ours are for good.
    let name = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        if libc::dladdr(address, &mut found) == 0 || found.dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(found.dli_fname)
    };
    fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()
}

/// Declares a table of a library's functions, each with its symbol version, and its `load`.
macro_rules! functions {
    (
        $(#[$doc:meta])*
        struct $table:ident {
            $($name:ident @ $version:literal ($($arg:ty),*) $(-> $result:ty)?;)*
        }
        $(optional {
            $($o_name:ident @ $o_version:literal ($($o_arg:ty),*) -> $o_result:ty;)*
        })?
    ) => {
        $(#[$doc])*
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)*
            $($(pub $o_name: Option<unsafe extern "C" fn($($o_arg),*) -> $o_result>,)*)?
        }

        impl $table {
            #[allow(clippy::missing_transmute_annotations)]
            fn load(library: &$crate::sys::library::Library) -> $crate::Result<Self> {
                use ::std::{ffi::CString, mem::transmute};
                let name = |name: &str| CString::new(name).unwrap_or_default();
                // SAFETY: each signature is that of the C function of this name and version. Only
                // optional addresses can be null, which is `None`.
                unsafe {
                    Ok(Self {
                        $($name: transmute(library.require(&name(stringify!($name)), $version)?),)*
                        $($($o_name:
                            transmute(library.find(&name(stringify!($o_name)), $o_version)),)*)?
                    })
                }
            }
        }
    };
}

pub(crate) use functions;
