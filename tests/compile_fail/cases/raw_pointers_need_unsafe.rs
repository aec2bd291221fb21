use eagerlink::verbs::{Device, RawSegments, RemoteAccess, Segment};

fn register(device: &Device, start: *mut u8) {
    let _ = device.memory().register_raw(start, 64, RemoteAccess::WRITE); //~ E0133 register_raw
}

fn vouch(segments: &[Segment]) -> RawSegments<'_> {
    RawSegments::new(segments) //~ E0133 RawSegments
}

fn adopt(device: &Device) {
    let context = device.raw_context().unwrap(); //~ E0133 raw_context
    let _ = Device::options().adopt(context, context, 1); //~ E0133 adopt
}

fn main() {}
