//! `verbs::cm` between two threads, on RoCE and on iWARP.

use std::{net::SocketAddr, thread, time::Duration};

use eagerlink::{
    ErrorKind::{self, InvalidInput, Rejected, TimedOut},
    units::{AckTimeout, Retry, RetryCount, RnrRetry, RnrTimer},
    verbs::{
        CompletionQueue, Device, Init, Inline, Operation, QueuePair, Rc, RemoteAccess, Request,
        Status,
        cm::{ConnectError, Connection, Listener, Route},
    },
};

use crate::{PATIENCE, assert_fails};

/// The client's address and the server's.
type Hosts = (&'static str, &'static str);

struct End {
    connection: Connection,
    cq: CompletionQueue,
}

fn queue_pair(device: &str, retry: Retry, receives: u64) -> (QueuePair<Rc, Init>, CompletionQueue) {
    let device = Device::open(device).unwrap();
    let cq = device.completion_queue(128).unwrap();
    let mut qp = device.queue_pair::<Rc>().retry(retry).build(&cq).unwrap();
    (0..receives).for_each(|id| qp.receive(id, device.buffer(64).unwrap()).unwrap());
    (qp, cq)
}

fn dial(
    hosts: Hosts,
    to: SocketAddr,
    retry: Retry,
    data: &[u8],
    timeout: Duration,
) -> Result<End, ConnectError> {
    let route = Route::resolve_from(hosts.0.parse().unwrap(), to, PATIENCE).unwrap();
    let (qp, cq) = queue_pair(route.device_name(), retry, 1);
    Ok(End { connection: route.connect(qp, data, timeout)?, cq })
}

fn listen(hosts: Hosts) -> (SocketAddr, Listener) {
    let listener = Listener::bind((hosts.1, 0)).unwrap();
    (listener.local_addr(), listener)
}

fn connect(hosts: Hosts, retries: [Retry; 2], server_receives: u64) -> (End, End) {
    let (address, mut listener) = listen(hosts);
    let client =
        thread::spawn(move || dial(hosts, address, retries[0], &[7; 56], PATIENCE).unwrap());
    let request = listener.next_request(PATIENCE).unwrap();
    assert_eq!(request.private_data(), [7; 56]);
    let (qp, cq) = queue_pair(request.device_name(), retries[1], server_receives);
    let connection = request.accept(qp, &[9; 196], PATIENCE).unwrap();
    (client.join().unwrap(), End { connection, cq })
}

fn carries_private_data_sends_and_reads_until_a_disconnect(hosts: Hosts) {
    let (mut client, mut server) = connect(hosts, [Retry::default(); 2], 2);
    assert_eq!(client.connection.private_data(), [9; 196]);
    assert_eq!(client.connection.peer_addr(), server.connection.local_addr());
    assert_eq!(server.connection.peer_addr().ip().to_string(), hosts.0);

    client.connection.queue_pair_mut().post(Request::send(Inline(b"first"))).unwrap();
    client.cq.wait(PATIENCE).unwrap().result().unwrap();
    assert_eq!(&server.cq.wait(PATIENCE).unwrap().into_buffer().unwrap()[..], b"first");
    let read = |reader: &mut End, owner: &End| {
        let memory = owner.connection.queue_pair().device().expose(4, RemoteAccess::READ).unwrap();
        memory.write(0, b"read").unwrap();
        let qp = reader.connection.queue_pair_mut();
        qp.post(Request::read(qp.device().buffer(4).unwrap(), memory.remote())).unwrap();
        assert_eq!(&reader.cq.wait(PATIENCE).unwrap().into_buffer().unwrap()[..], b"read");
    };
    read(&mut client, &server);
    read(&mut server, &client);

    assert!(!server.connection.wait_for_disconnect(Duration::ZERO).unwrap());
    client.connection.disconnect().unwrap();
    assert!(server.connection.wait_for_disconnect(PATIENCE).unwrap());
    for end in [&mut client, &mut server] {
        let flushed = end.cq.wait(PATIENCE).unwrap();
        assert_eq!((flushed.operation(), flushed.status()), (Operation::Receive, Status::Flushed));
    }
}

fn a_dropped_connection_is_noticed(hosts: Hosts) {
    let (mut client, server) = connect(hosts, [Retry::default(); 2], 0);
    drop(server);
    assert!(client.connection.wait_for_disconnect(PATIENCE).unwrap());
}

fn refusals_and_silence_are_errors(hosts: Hosts) {
    let (address, mut listener) = listen(hosts);
    assert_fails(listener.next_request(Duration::ZERO), TimedOut, &[hosts.1]);
    assert_fails(Listener::bind(address), ErrorKind::Unavailable, &["another port"]);
    let failure = move |data: &[u8], timeout| {
        dial(hosts, address, Retry::default(), data, timeout).err().unwrap()
    };

    let client = thread::spawn(move || failure(b"", PATIENCE));
    listener.next_request(PATIENCE).unwrap().reject(b"busy").unwrap();
    let refused = client.join().unwrap();
    assert_eq!((refused.error().kind(), &refused.private_data()[..4]), (Rejected, &b"busy"[..]));

    let client = thread::spawn(move || failure(b"", PATIENCE));
    drop(listener.next_request(PATIENCE).unwrap());
    assert_eq!(client.join().unwrap().error().kind(), Rejected);

    assert_fails::<()>(Err(failure(&[0; 57], PATIENCE).into()), InvalidInput, &["57", "56"]);
    assert_fails::<()>(Err(failure(b"", Duration::from_millis(50)).into()), TimedOut, &["50ms"]);
    drop(listener);
    assert_fails::<()>(Err(failure(b"", PATIENCE).into()), Rejected, &["nothing listens"]);
}

#[test]
fn an_address_without_a_port_is_refused() {
    assert_fails(Route::resolve("10.77.0.2", PATIENCE), InvalidInput, &["HOST:PORT"]);
}

mod rxe {
    use super::*;

    const HOSTS: Hosts = ("10.77.0.1", "10.77.0.2");

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_connection_carries_data_until_either_end_leaves() {
        carries_private_data_sends_and_reads_until_a_disconnect(HOSTS);
        a_dropped_connection_is_noticed(HOSTS);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_connection_that_is_not_accepted_says_why() {
        refusals_and_silence_are_errors(HOSTS);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn each_end_keeps_its_own_retry_settings_for_its_own_sends() {
        let impatient = Retry::default()
            .with_retry_cnt(RetryCount::new(3).unwrap())
            .with_rnr_retry(RnrRetry::new(0).unwrap())
            .with_ack_timeout(AckTimeout::new(19).unwrap())
            .with_min_rnr_timer(RnrTimer::new(5).unwrap());
        let (mut client, server) = connect(HOSTS, [impatient, Retry::default()], 0);
        assert_eq!(client.connection.retry().unwrap(), Some(impatient));
        assert_eq!(server.connection.retry().unwrap(), Some(Retry::default()));
        client.connection.queue_pair_mut().post(Request::send(Inline(b"early"))).unwrap();
        assert_eq!(client.cq.wait(PATIENCE).unwrap().status(), Status::RnrRetryExceeded);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn the_address_decides_the_adapter() {
        let route =
            Route::resolve_from(HOSTS.0.parse().unwrap(), (HOSTS.1, 7174), PATIENCE).unwrap();
        let (qp, mut cq) = queue_pair("rxe1", Retry::default(), 1);
        assert_fails(
            route.connect(qp, b"", PATIENCE).map_err(Into::into),
            InvalidInput,
            &["build it on rxe0"],
        );
        assert!(cq.wait(PATIENCE).unwrap().into_buffer().is_some());
        let nobody = Route::resolve("10.77.0.9:7174", Duration::from_millis(400));
        assert_fails(nobody, TimedOut, &["10.77.0.9", "ping"]);
        // The VM has no network, and so no route to this documentation address.
        assert_fails(
            Route::resolve("192.0.2.1:7174", PATIENCE),
            ErrorKind::Unavailable,
            &["rdma link"],
        );
        assert_fails(Listener::bind("192.0.2.1:0"), ErrorKind::Unavailable, &["rdma link"]);
    }
}

mod siw {
    use super::*;

    const HOSTS: Hosts = ("10.78.0.1", "10.78.0.1");

    #[test]
    #[ignore = "needs the VM with siw: run scripts/test"]
    fn a_connection_carries_data_until_either_end_leaves() {
        carries_private_data_sends_and_reads_until_a_disconnect(HOSTS);
        a_dropped_connection_is_noticed(HOSTS);
    }

    #[test]
    #[ignore = "needs the VM with siw: run scripts/test"]
    fn a_connection_that_is_not_accepted_says_why() {
        refusals_and_silence_are_errors(HOSTS);
    }

    #[test]
    #[ignore = "needs the VM with siw: run scripts/test"]
    fn retry_settings_and_connecting_by_number_are_not_applicable() {
        let (client, _server) = connect(HOSTS, [Retry::default(); 2], 0);
        assert_eq!(client.connection.retry().unwrap(), None);
        assert_fails(
            client.connection.queue_pair().retry(),
            ErrorKind::Unsupported,
            &["not applicable"],
        );
        let (qp, _cq) = queue_pair("siw0", Retry::default(), 0);
        let address = qp.address();
        assert_fails(qp.connect(&address), ErrorKind::Unsupported, &["rdma_cm"]);
    }
}
