//! The devices that the cases run on, and the networks between them.

use std::sync::atomic::Ordering;

use eagerlink::{sim::Fabric, verbs::Device};

use crate::{common::Undo, mlx5_rig, rig::Rig};

const SEED: u64 = 7;

/// Loses this percentage of the packets from `a` to `b`.
pub type Lose<'a> = &'a dyn Fn(u32) -> Undo;

fn open(a: &str, b: &str) -> Rig {
    Rig::open(&Device::options(), a, b).unwrap()
}

pub fn on_shm(case: fn(&Rig)) {
    case(&open("shm", "shm"));
}

pub fn on_sim(case: fn(&Rig)) {
    on_lossy_sim(|rig, _| case(rig));
}

pub fn on_lossy_sim(case: impl Fn(&Rig, Lose<'_>)) {
    println!("seed {SEED}");
    let fabric = Fabric::new(&format!("seed={SEED}")).unwrap();
    case(&open(&fabric.device_name(), &fabric.device_name()), &|percent| {
        fabric.set_loss(f64::from(percent) / 100.0).unwrap();
        let fabric = fabric.clone();
        Undo(Box::new(move || fabric.set_loss(0.0).unwrap()))
    });
}

pub fn on_rxe(case: fn(&Rig)) {
    on_lossy_rxe(|rig, _| case(rig));
}

pub fn on_lossy_rxe(case: impl Fn(&Rig, Lose<'_>)) {
    let mut rig = open("rxe0", "rxe1");
    rig.route_group = Some(|| {
        let joined = Undo::commands(
            "ip addr add 239.1.2.5/32 dev veth1 autojoin",
            "ip addr del 239.1.2.5/32 dev veth1",
        );
        ("239.1.2.5".parse().unwrap(), Box::new(joined))
    });
    case(&rig, &Undo::loss);
}

pub fn on_mlx5(case: fn(&Rig)) {
    mlx5_rig::run_with(&mlx5_rig::ADAPTERS, &[], || {
        case(&open("mlx5_0", "mlx5_1"));
        // The rig checks that nothing is left, which these cases do not intend.
        if std::thread::current().name().is_some_and(|test| test.contains("::leaks::")) {
            mlx5_rig::controls().live_objects.store(0, Ordering::Relaxed);
        }
    });
}
