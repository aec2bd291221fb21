//! A ping-pong of datagrams. The other end may be rdma-core's `ibv_ud_pingpong`.
//!
//! ```sh
//! cargo run --example ud_pingpong &
//! cargo run --example ud_pingpong -- localhost
//! ```

mod pingpong;

use eagerlink::verbs::{Request, Ud};

fn main() -> std::process::ExitCode {
    pingpong::run(1024, |game| {
        let mut cq = game.device.completion_queue(128)?;
        let qp = game.device.queue_pair::<Ud>().build(&cq)?;
        let (peer, mut qp) =
            game.meet(qp, |qp, peer| Ok((qp.destination(&peer)?, qp.activate()?)))?;
        game.play(&mut qp, &mut cq, |qp, ball| qp.post(Request::send_to(ball, &peer)))
    })
}
