//! Objects that are shared with code that calls libibverbs itself.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{c_int, c_void},
    ptr,
};

use eagerlink::{
    ErrorKind::{InvalidInput, Unsupported},
    verbs::{Device, Inline, RawSegments, Rc, RemoteAccess, Request, Segment},
};
use libloading::os::unix::Library;

use crate::rig::{End, Pair, Rig, assert_fails, filled};

type Object = *mut c_void;

/// The start of an `ibv_mr`.
#[repr(C)]
struct Region {
    context: Object,
    domain: Object,
    address: *const u8,
    len: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
}

/// # Safety
/// `F` is the type of the libibverbs function called `name`.
unsafe fn function<F: Copy>(name: &str) -> F {
    let path = env::var_os("EAGERLINK_LIBIBVERBS").unwrap_or("libibverbs.so.1".into());
    // SAFETY: the crate has loaded the library for good; the rest is the caller's contract.
    unsafe { *Library::new(path).unwrap().get::<F>(name.as_bytes()).unwrap() }
}

fn port_of(device: &Device) -> u8 {
    device.name().split_once(':').map_or(1, |(_, port)| port.parse().unwrap())
}

pub fn raw_pointers_are_libibverbs_own_objects(rig: &Rig) {
    let device = &rig.a;
    let channel = device.completion_channel().unwrap();
    let cq = channel.completion_queue(256).unwrap();
    let qp = device.queue_pair::<Rc>().build(&cq).unwrap();
    let (buffer, exposed) = (filled(device, b"x"), device.expose(8, RemoteAccess::READ).unwrap());
    let shared = device.memory().share(&b"shared"[..]).unwrap();
    // SAFETY: the objects are only read, and each structure starts with the pointers named here.
    unsafe {
        if device.provider() != "ibverbs" {
            assert_fails(device.raw_context(), Unsupported, &["not a libibverbs device"]);
            return assert!(
                qp.raw_qp().is_err() && cq.raw_cq().is_err() && buffer.raw_region().is_err()
            );
        }
        let field = |object: Object, index| object.cast::<Object>().add(index).read();
        let (context, domain) = (device.raw_context().unwrap(), device.raw_domain().unwrap());
        let (raw_qp, raw_cq) = (qp.raw_qp().unwrap(), cq.raw_cq().unwrap());
        assert_eq!(
            [field(domain, 0), field(raw_qp, 2), field(raw_qp, 3)],
            [context, domain, raw_cq]
        );
        assert_eq!(field(raw_cq, 1), channel.raw_channel().unwrap());
        if let Ok(srq) = device.shared_receive_queue::<Rc>(4, 1) {
            assert_eq!(field(srq.raw_srq().unwrap(), 2), domain);
        }
        let region = |raw: eagerlink::Result<Object>| &*raw.unwrap().cast::<Region>();
        assert_eq!(region(buffer.raw_region()).address, buffer.as_ptr());
        assert_eq!(region(shared.raw_region()).len, 6);
        assert_eq!(region(exposed.raw_region()).rkey, exposed.remote().rkey());
    }
}

pub fn a_context_and_a_domain_of_c_code_are_adopted_and_left_open(rig: &Rig) {
    if rig.b.provider() != "ibverbs" {
        // SAFETY: null is refused.
        let adopted = unsafe { Device::options().adopt(ptr::null_mut(), ptr::null_mut(), 1) };
        return assert_fails(adopted, InvalidInput, &["null"]);
    }
    type Make = unsafe extern "C" fn(Object) -> Object;
    type Destroy = unsafe extern "C" fn(Object) -> c_int;
    type Register = unsafe extern "C" fn(Object, *mut u8, usize, c_int) -> *mut Region;
    let mut bytes = *b"........";
    // SAFETY: the signatures are libibverbs'. The C objects outlive the device, and `bytes` are
    // left alone from the post to the completion.
    unsafe {
        let theirs = rig.b.raw_context().unwrap();
        let context = function::<Make>("ibv_open_device")(theirs.cast::<Object>().read());
        let domain = function::<Make>("ibv_alloc_pd")(context);
        let region = function::<Register>("ibv_reg_mr")(domain, bytes.as_mut_ptr(), 8, 1);
        let adopt = |context, domain| Device::options().adopt(context, domain, port_of(&rig.b));
        assert_fails(adopt(theirs, domain), InvalidInput, &["another context"]);
        assert_ne!(adopt(context, ptr::null_mut()).unwrap().raw_domain().unwrap(), domain);

        let device = adopt(context, domain).unwrap();
        assert_eq!((device.name(), device.raw_domain().unwrap()), (rig.b.name(), domain));
        // The descriptor is as C left it, and would block.
        assert_eq!(device.next_event(), None);
        let mut pair = Pair::<Rc>::connect(End::new(&rig.a, |qp| qp), End::new(&device, |qp| qp));
        let segments = [Segment::new((*region).address as u64, 8, (*region).lkey)];
        pair.b.qp.receive(0, RawSegments::new(&segments)).unwrap();
        pair.a.qp.post(Request::send(Inline(b"ported"))).unwrap();
        drop(pair.success_at_b());
        drop((pair, device));

        let objects = [
            ("ibv_dereg_mr", region.cast()),
            ("ibv_dealloc_pd", domain),
            ("ibv_close_device", context),
        ];
        for (name, object) in objects {
            assert_eq!(function::<Destroy>(name)(object), 0, "{name}");
        }
    }
    assert_eq!(&bytes, b"ported..");
}
