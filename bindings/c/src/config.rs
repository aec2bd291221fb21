//! What an endpoint is opened with.

use std::{
    ffi::{OsStr, c_char, c_int},
    os::unix::ffi::OsStrExt,
    time::Duration,
};

use eagerlink::{
    Config, Result, Transport,
    params::{Params, ParamsBuilder},
};

use crate::{
    arguments::{c_string, exclusive, free_handle, invalid, new_handle, produce, text},
    report,
    result::{eagerlink_result, guard},
};

/// An RC connection for each peer, up to `max_connections`, and reliable UD for the rest.
pub const EAGERLINK_TRANSPORT_RC: c_int = 0;
/// Reliable UD for every peer.
pub const EAGERLINK_TRANSPORT_UD: c_int = 1;

/// The choices for eagerlink_open().
pub struct eagerlink_config {
    config: Config,
    params: ParamsBuilder,
}

impl Default for eagerlink_config {
    fn default() -> Self {
        Self { config: Config::default(), params: Params::builder() }
    }
}

impl eagerlink_config {
    pub(crate) fn load(&self) -> Result<Config> {
        let params = self.params.clone().load()?;
        params.warnings().iter().for_each(report::once);
        Ok(self.config.clone().params(params))
    }
}

/// # Safety
/// `config` is null or live.
unsafe fn change(
    config: *mut eagerlink_config,
    edit: impl FnOnce(Config) -> Result<Config>,
) -> eagerlink_result {
    guard(|| {
        // SAFETY: the caller's contract.
        let config = &mut unsafe { exclusive(config, "config") }?.config;
        *config = edit(config.clone())?;
        Ok(())
    })
}

/// Keeps a change to the parameters only if they still load, so that an error is its own call's.
///
/// # Safety
/// `config` is null or live.
unsafe fn change_params(
    config: *mut eagerlink_config,
    edit: impl FnOnce(ParamsBuilder) -> Result<ParamsBuilder>,
) -> eagerlink_result {
    guard(|| {
        // SAFETY: the caller's contract.
        let params = &mut unsafe { exclusive(config, "config") }?.params;
        let edited = edit(params.clone())?;
        edited.clone().load()?;
        *params = edited;
        Ok(())
    })
}

/// Makes a configuration with the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_new(
    config: *mut *mut eagerlink_config,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { guard(|| produce(config, "config", || Ok(new_handle(eagerlink_config::default())))) }
}

/// Frees a configuration. Endpoints that were opened with it do not need it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_free(config: *mut eagerlink_config) {
    // SAFETY: the contract.
    unsafe { free_handle(config) }
}

/// Uses this device alone, such as "shm" or "mlx5_0:1", or chooses from a list such as
/// "shm,mlx5_0,mlx5_1". The default is EAGERLINK_DEVICE, or else shm for peers on this host and up
/// to two of the adapters' ports, the best by rank, for the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set_device(
    config: *mut eagerlink_config,
    name: *const c_char,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { change(config, |config| Ok(config.device(text(name, "name")?))) }
}

/// Uses this entry of the adapter's GID table, in place of the best one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set_gid_index(
    config: *mut eagerlink_config,
    index: u32,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { change(config, |config| Ok(config.gid_index(index))) }
}

/// Chooses EAGERLINK_TRANSPORT_RC, the default, or EAGERLINK_TRANSPORT_UD. A pair of endpoints
/// uses UD if either asks for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set_transport(
    config: *mut eagerlink_config,
    transport: c_int,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        change(config, |config| match transport {
            EAGERLINK_TRANSPORT_RC => Ok(config.transport(Transport::Rc)),
            EAGERLINK_TRANSPORT_UD => Ok(config.transport(Transport::Ud)),
            _ => Err(invalid(format!("{transport} is not a transport"))),
        })
    }
}

/// Sets how long an idle blocking call spins before it yields. The default is 20.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set_yield_after(
    config: *mut eagerlink_config,
    microseconds: u64,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { change(config, |config| Ok(config.yield_after(Duration::from_micros(microseconds)))) }
}

/// Sets how long an idle blocking call polls before it sleeps. The default is 2000.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set_sleep_after(
    config: *mut eagerlink_config,
    microseconds: u64,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { change(config, |config| Ok(config.sleep_after(Duration::from_micros(microseconds)))) }
}

/// Has the endpoint keep events for eagerlink_next_event().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set_peer_events(
    config: *mut eagerlink_config,
    is_on: bool,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { change(config, |config| Ok(config.peer_events(is_on))) }
}

/// Adds a params file, which overrides the shipped one, /etc and EAGERLINK_PARAMS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_add_params_file(
    config: *mut eagerlink_config,
    path: *const c_char,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        change_params(config, |params| {
            Ok(params.file(OsStr::from_bytes(c_string(path, "path")?.to_bytes())))
        })
    }
}

/// Sets one parameter, such as "retry_cnt" to "3". It overrides files and the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set(
    config: *mut eagerlink_config,
    key: *const c_char,
    value: *const c_char,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        change_params(config, |params| Ok(params.set(text(key, "key")?, text(value, "value")?)))
    }
}

/// Replaces a parameter's built-in value. Files and the environment still override it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_config_set_default(
    config: *mut eagerlink_config,
    key: *const c_char,
    value: *const c_char,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        change_params(config, |params| {
            Ok(params.set_default(text(key, "key")?, text(value, "value")?))
        })
    }
}
