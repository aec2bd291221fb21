use eagerlink::verbs::Device;
use std::sync::atomic::AtomicU8;

fn let_a_peer_forge_pointers(device: &Device, names: Vec<String>) {
    let _ = device.memory().register_slice(names); //~ E0277 Pod
}

fn let_a_peer_make_a_third_truth_value(device: &Device, flags: Vec<bool>) {
    let _ = device.memory().register_slice(flags); //~ E0277 Pod
}

fn share_what_can_change(device: &Device, cells: Vec<AtomicU8>) {
    let _ = device.memory().share(cells); //~ E0277 Pod
}

fn main() {}
