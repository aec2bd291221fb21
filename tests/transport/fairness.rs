//! Equal peers that always have messages for a server's wildcard receives.

use std::time::Duration;

use eagerlink::{Endpoint, Envelope, Match};

use crate::{
    links::{Client, Link},
    support::{eventually, succeeds},
};

const PEERS: usize = 4;
const IN_FLIGHT: usize = 64;
const SAMPLE: usize = 2000;
const CAP: usize = 1 << 20;

struct Sender {
    client: Client,
    started: usize,
    completed: usize,
    served: usize,
}

impl Sender {
    fn keep_busy(&mut self) {
        let Client { endpoint, server, .. } = &mut self.client;
        for _ in 0..IN_FLIGHT {
            while self.started - self.completed < IN_FLIGHT {
                let envelope = Envelope::new(*server, 1).data(self.started as u64);
                endpoint.start_send(envelope, vec![0; 8]);
                self.started += 1;
            }
            let Some(completion) = endpoint.test_any() else { return };
            completion.result.unwrap();
            self.completed += 1;
        }
    }
}

struct Crowd {
    server: Endpoint,
    senders: [Sender; PEERS],
    posted: bool,
}

impl Crowd {
    /// Returns whose message it was.
    fn serve_one(&mut self) -> usize {
        let recv = self.posted.then(|| self.server.start_recv(Match::any(), vec![0; 8]));
        let status = eventually(|| {
            self.senders.iter_mut().for_each(Sender::keep_busy);
            match recv {
                Some(recv) => self.server.test(recv).unwrap().map(|it| it.result.unwrap()),
                None => self.server.recv_timeout(Match::any(), &mut [0; 8], Duration::ZERO).ok(),
            }
        });
        let from = self.senders.iter().position(|it| it.client.id == status.peer).unwrap();
        assert_eq!(status.data, Some(self.senders[from].served as u64));
        self.senders[from].served += 1;
        from
    }

    fn assert_fair(&mut self, when: &str) {
        for _ in 0..5 {
            let mut shares = [0; PEERS];
            (0..SAMPLE).for_each(|_| shares[self.serve_one()] += 1);
            let least = SAMPLE / PEERS / 4;
            assert!(shares.iter().all(|&share| share >= least), "{when} the flood: {shares:?}");
        }
    }
}

fn shares_are_fair_before_and_after_a_flood(link: Link, posted: bool) {
    let mut server = link.open(&[("max_unexpected", &CAP.to_string())]);
    let senders = [(); PEERS].map(|()| {
        let client = Client::new(link.open(&[]), &mut server).greeted(&mut server);
        Sender { client, started: 0, completed: 0, served: 0 }
    });
    let mut crowd = Crowd { server, senders, posted };
    crowd.assert_fair("before");

    // Until the first sender has been held back for a good while.
    let mut held_back = 0;
    eventually(|| {
        let before = crowd.senders[0].completed;
        crowd.senders[0].keep_busy();
        crowd.server.progress();
        held_back = if crowd.senders[0].completed == before { held_back + 1 } else { 0 };
        (held_back >= 200 && crowd.server.unexpected_bytes() >= CAP / 4).then_some(())
    });
    // Serving a backlog in the order of its arrival is fair enough.
    let flooded = crowd.senders[0].started;
    succeeds(1, "the flood's messages", |_| {
        crowd.serve_one();
        crowd.senders[0].served >= flooded
    });
    (0..flooded).for_each(|_| _ = crowd.serve_one());
    crowd.assert_fair("after");
}

#[test]
fn posted_wildcard_receives_are_shared_fairly_before_and_after_a_flood() {
    shares_are_fair_before_and_after_a_flood(Link::SHM, true);
}

#[test]
fn blocking_wildcard_receives_are_shared_fairly_before_and_after_a_flood() {
    shares_are_fair_before_and_after_a_flood(Link::SHM, false);
}

#[test]
fn wildcard_receives_are_shared_fairly_without_rings() {
    shares_are_fair_before_and_after_a_flood(Link::SHM_WITHOUT_RINGS, true);
}
