//! Per-device parameters, their layering, and the gate that decides whether the eager ring is safe.
//!
//! Params files use the format of Open MPI's `mca-btl-openib-device-params.ini`: each section
//! names adapters by vendor and part id and sets keys for them. [`Params`] holds every layer,
//! [`Params::settings`] resolves them for one device, and [`Settings::eager_gate`] decides.
//! Nothing here opens a device.
//!
//! ```
//! use eagerlink::params::{GateFacts, InOrderAnswer, Params};
//!
//! let site = "[ConnectX-6]\nvendor_id = 0x2c9\nvendor_part_id = 4123\nretry_cnt = 3\n";
//! let params = Params::builder().ignore_environment().text("site.ini", site).load()?;
//! let settings = params.settings(0x2c9, 4123);
//! assert_eq!(settings.retry().retry_cnt.get(), 3);
//! assert!(!settings.eager_gate(&GateFacts::new(InOrderAnswer::No)).is_open());
//! # Ok::<(), eagerlink::Error>(())
//! ```

mod arch;
mod file;
mod gate;
mod ids;
mod keys;
mod layers;
mod settings;
mod slips;
mod syntax;
mod value;
mod variables;

pub use arch::HostArch;
pub use file::{ParamsFile, Section};
pub use gate::{GateDecision, GateFacts, InOrderAnswer};
pub use layers::{Params, ParamsBuilder};
pub use settings::{Setting, Settings, Source, Unapplied};
pub use variables::unknown_variables;
