//! The direct path beside libmlx5, on the emulated adapter: the same requests go to two queue pairs
//! that are alike, and all that the hardware can see must be equal.

use crate::mlx5_rig;

mod host_rig;
mod twins;
