//! The kinds of link that a test can run over, and a server's clients on them.

use std::time::Duration;

use eagerlink::{Endpoint, Envelope, Match, PeerId, Request, Transport, sim::Fabric};

use crate::support::{Pair, Settings, config, eventually};

/// Where endpoints open. With a fabric they are simulated.
pub struct Link {
    pub fabric: Option<Fabric>,
    transport: Transport,
    settings: Settings<'static>,
}

impl Link {
    pub const SHM: Self = Self { fabric: None, transport: Transport::Rc, settings: &[] };
    pub const SHM_WITHOUT_RINGS: Self =
        Self { fabric: None, transport: Transport::Rc, settings: &[("use_eager_rdma", "0")] };
    pub const SHM_UD: Self = Self { fabric: None, transport: Transport::Ud, settings: &[] };

    pub fn sim(transport: Transport) -> Self {
        Self { fabric: Some(Fabric::new("").unwrap()), transport, settings: &[] }
    }

    pub fn reliable_connections() -> [Self; 2] {
        [Self::SHM, Self::sim(Transport::Rc)]
    }

    pub fn open(&self, more: Settings) -> Endpoint {
        let device = self.fabric.as_ref().map_or("shm".into(), Fabric::device_name);
        let settings = [&[("linger", "0ms")], self.settings, more].concat();
        Endpoint::open(config(&device, &settings).transport(self.transport)).unwrap()
    }

    pub fn pair(&self) -> Pair {
        println!("simulated: {}", self.fabric.is_some());
        Pair::of(self.open(&[]), self.open(&[]))
    }

    /// Lets what is on the wire arrive, without a call on any endpoint.
    pub fn settle(&self) {
        self.fabric.iter().for_each(|fabric| fabric.advance(Duration::from_micros(20)));
    }
}

/// An endpoint that talks to a server.
pub struct Client {
    pub endpoint: Endpoint,
    pub server: PeerId,
    /// As the server knows it.
    pub id: PeerId,
}

impl Client {
    pub fn new(mut endpoint: Endpoint, server: &mut Endpoint) -> Self {
        let id = server.add_peer(&endpoint.address()).unwrap();
        Self { server: endpoint.add_peer(&server.address()).unwrap(), id, endpoint }
    }

    /// Connected, and with rings both ways if the link has any.
    pub fn greeted(mut self, server: &mut Endpoint) -> Self {
        for _ in 0..50 {
            let ours = [
                self.endpoint.start_send(Envelope::new(self.server, 0), vec![]),
                self.endpoint.start_recv(Match::any().tag(0), vec![]),
            ];
            let theirs = [
                server.start_send(Envelope::new(self.id, 0), vec![]),
                server.start_recv(Match::peer(self.id).tag(0), vec![]),
            ];
            let (mut ours, mut theirs) = (ours.to_vec(), theirs.to_vec());
            eventually(|| {
                self.endpoint.progress();
                server.progress();
                let done = all_done(&mut self.endpoint, &mut ours) & all_done(server, &mut theirs);
                done.then_some(())
            });
        }
        self
    }
}

/// Takes the completions at the front of `requests`, each of which must have succeeded.
pub fn all_done(endpoint: &mut Endpoint, requests: &mut Vec<Request>) -> bool {
    while let Some(completion) = requests.first().and_then(|&first| endpoint.test(first).unwrap()) {
        completion.result.unwrap();
        requests.remove(0);
    }
    requests.is_empty()
}
