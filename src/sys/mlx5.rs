//! The functions of libmlx5 that lay an adapter's queues open (`infiniband/mlx5dv.h`).
#![allow(unsafe_code, non_camel_case_types)]

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use super::{
    c::{ibv_device, ibv_qp},
    library::{Library, functions},
};
use crate::Result;

functions! {
    /// libmlx5, of rdma-core 22 or later.
    struct Mlx5 {
        mlx5dv_is_supported @ c"MLX5_1.8" (*mut ibv_device) -> bool;
        mlx5dv_init_obj @ c"MLX5_1.2" (*mut mlx5dv_obj, u64) -> c_int;
        mlx5dv_devx_qp_query @ c"MLX5_1.8"
            (*mut ibv_qp, *const c_void, usize, *mut c_void, usize) -> c_int;
    }
}

/// The copy that libibverbs loaded when it listed the devices. Another would not know its objects.
pub(crate) fn get() -> Result<&'static Mlx5> {
    static MLX5: OnceLock<Mlx5> = OnceLock::new();
    if let Some(mlx5) = MLX5.get() {
        return Ok(mlx5);
    }
    let mlx5 = Mlx5::load(&Library::already_loaded("libmlx5.so.1")?)?;
    Ok(MLX5.get_or_init(|| mlx5))
}

/// For each kind of object, the object and where to describe it.
pub(crate) type mlx5dv_obj = [[*mut c_void; 2]; 7];

/// What `mlx5dv_init_obj` tells of one kind of object. The default asks for no optional field.
pub(crate) trait Description: Default {
    /// Its place in [`mlx5dv_obj`], and the number of its `MLX5DV_OBJ_` bit.
    const KIND: usize;
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct mlx5dv_wq {
    pub buf: *mut u8,
    pub wqe_cnt: u32,
    pub stride: u32,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct mlx5dv_bf {
    pub reg: *mut u8,
    pub size: u32,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct mlx5dv_qp {
    pub dbrec: *mut u32,
    pub sq: mlx5dv_wq,
    pub rq: mlx5dv_wq,
    pub bf: mlx5dv_bf,
    pub comp_mask: u64,
    optional: [u64; 4],
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct mlx5dv_cq {
    pub buf: *mut u8,
    pub dbrec: *mut u32,
    pub cqe_cnt: u32,
    pub cqe_size: u32,
    pub cq_uar: *mut u8,
    pub cqn: u32,
    pub comp_mask: u64,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct mlx5dv_srq {
    pub buf: *mut u8,
    pub dbrec: *mut u32,
    pub stride: u32,
    pub head: u32,
    pub tail: u32,
    pub comp_mask: u64,
    optional: u32,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct mlx5dv_ah {
    /// The three segments that a datagram's work request copies.
    pub av: *const [[u64; 2]; 3],
    pub comp_mask: u64,
}

impl Description for mlx5dv_qp {
    const KIND: usize = 0;
}

impl Description for mlx5dv_cq {
    const KIND: usize = 1;
}

impl Description for mlx5dv_srq {
    const KIND: usize = 2;
}

impl Description for mlx5dv_ah {
    const KIND: usize = 5;
}

impl Mlx5 {
    /// # Safety
    /// `object` is a live object of this driver, of the kind that `T` describes.
    pub unsafe fn describe<T: Description>(&self, object: *mut c_void) -> std::io::Result<T> {
        let (mut description, mut objects) = (T::default(), mlx5dv_obj::default());
        objects[T::KIND] = [object, (&raw mut description).cast()];
        // SAFETY: the call uses only the pair that the bit names.
        match unsafe { (self.mlx5dv_init_obj)(&mut objects, 1 << T::KIND) } {
            0 => Ok(description),
            errno => Err(std::io::Error::from_raw_os_error(errno)),
        }
    }
}
