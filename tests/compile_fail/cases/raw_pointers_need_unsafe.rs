use eagerlink::verbs::{Device, RawSegments, RemoteAccess, Segment};

fn register(device: &Device, start: *mut u8) {
    let _ = device.memory().register_raw(start, 64, RemoteAccess::WRITE); //~ E0133 register_raw
}

fn vouch(segments: &[Segment]) -> RawSegments<'_> {
    RawSegments::new(segments) //~ E0133 RawSegments
}

fn main() {}
