//! A ping-pong over a reliable connection. The other end may be rdma-core's `ibv_rc_pingpong`.
//!
//! ```sh
//! cargo run --example rc_pingpong &
//! cargo run --example rc_pingpong -- localhost
//! ```

mod pingpong;

use eagerlink::verbs::{Rc, Request};

fn main() -> std::process::ExitCode {
    pingpong::run(4096, |game| {
        let mut cq = game.device.completion_queue(128)?;
        let qp = game.device.queue_pair::<Rc>().build(&cq)?;
        let mut qp = game.meet(qp, |qp, peer| qp.connect(&peer))?;
        game.play(&mut qp, &mut cq, |qp, ball| qp.post(Request::send(ball)))
    })
}
