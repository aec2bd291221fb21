//! The link where `sim` is kinder than a real device.

mod rxe {
    use std::time::Duration;

    use eagerlink::{
        link::Link,
        units::{Lid, Retry},
        verbs::Device,
    };

    use crate::common::{Undo, eventually};

    /// Sends one long packet from `links[from]` to `links[0]`, and returns whether it completed.
    fn send(links: &mut [Link; 3], from: usize) -> bool {
        let (hub, before) = (links[0].address(), links[from].counters().completed);
        assert!(links[from].try_send(&hub, &[1; 60_000]).unwrap());
        eventually("the end of a send", || {
            Link::wait_any(&mut links.each_mut(), Duration::ZERO).unwrap();
            while links[0].try_recv(&mut Vec::new()).unwrap().is_some() {}
            links[from].counters().in_flight() == 0
        });
        links[from].counters().completed > before
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_link_joins_its_multicast_group() {
        let builder = Link::builder().multicast_group("239.1.2.8".parse().unwrap(), Lid::new(0));
        let open = |name| builder.open(&Device::open(name).unwrap()).unwrap();
        let mut links = ["rxe0", "rxe1"].map(open);
        for (from, to) in [(0, 1), (1, 0)] {
            assert!(links[from].try_multicast(b"who has").unwrap());
            let (sender, mut packet) = (links[from].address(), Vec::new());
            eventually("the multicast", || {
                links[to].try_recv(&mut packet).unwrap() == Some(sender)
            });
            assert_eq!(packet, b"who has");
        }
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_shared_queue_gets_back_the_buffers_of_half_received_packets() {
        let retry = Retry::default()
            .with_retry_cnt("0".parse().unwrap())
            .with_rnr_retry("0".parse().unwrap())
            .with_ack_timeout("100ms".parse().unwrap());
        let builder = Link::builder().retry(retry).receive_depth(3).send_depth(1);
        let open = |name| builder.open(&Device::open(name).unwrap()).unwrap();
        let mut links = ["rxe1", "rxe0", "rxe0"].map(open);
        // This connection stays open, and so keeps the shared queue in use.
        eventually("a first packet", || send(&mut links, 1));
        let loss = Undo::loss(25);
        while links[2].counters().reconnects < 10 {
            send(&mut links, 2);
        }
        drop(loss);
        assert!((0..5).any(|_| send(&mut links, 2)), "{:?}", links[2].counters());
    }
}
