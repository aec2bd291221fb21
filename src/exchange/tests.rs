use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::TcpListener,
};

use super::{listener::MAX_PENDING, *};

const PATIENCE: Duration = Duration::from_secs(60);

fn listener() -> (Listener, String) {
    let listener = Listener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().to_string();
    (listener, address)
}

fn polite(_: SocketAddr, greeting: &[u8]) -> Result<Vec<u8>> {
    greeting.strip_prefix(b"hello ").map(Vec::from).ok_or_else(|| Error::invalid("it is rude"))
}

/// Answers one caller with its own name.
fn echo(listener: &mut Listener) -> Vec<u8> {
    let (name, caller) = listener.accept(PATIENCE, polite).unwrap();
    caller.answer(&name).unwrap();
    name
}

fn meet(listener: &mut Listener, address: &str) {
    thread::scope(|scope| {
        let calling = scope.spawn(|| connect(address, b"hello caller", PATIENCE));
        assert_eq!(echo(listener), b"caller");
        assert_eq!(calling.join().unwrap().unwrap().0, b"caller");
    });
}

#[test]
fn strangers_learn_nothing_and_do_not_end_the_wait() {
    let (mut listener, address) = listener();
    let stranger = |words: &[u8]| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(words).unwrap();
        stream
    };
    drop(stranger(b""));
    drop(stranger(&frame::encode(b"hello and gone").unwrap()));
    let words: [&[u8]; _] = [b"", b"GET / HTTP/1.1\r\n", b"EGLX\xff\xff", b"EGLX\x04\0rude"];
    let mut strangers = Vec::from(words.map(stranger));
    strangers.extend((0..=MAX_PENDING).map(|_| stranger(b"EGLX\x09\0half")));
    meet(&mut listener, &address);
    drop(listener);
    assert!(strangers.iter_mut().all(|stream| !matches!(stream.read(&mut [0]), Ok(1))));
}

#[test]
fn one_socket_hands_out_more_callers_than_can_wait_at_once() {
    let (mut listener, address) = listener();
    let names: BTreeSet<_> = (0..2 * MAX_PENDING).map(|it| it.to_string().into_bytes()).collect();
    thread::scope(|scope| {
        for name in &names {
            scope.spawn(|| {
                let answer = connect(&address, &[b"hello ", &name[..]].concat(), PATIENCE);
                assert_eq!(answer.unwrap().0, *name);
            });
        }
        assert_eq!(names.iter().map(|_| echo(&mut listener)).collect::<BTreeSet<_>>(), names);
    });
}

#[test]
fn a_greeting_may_come_in_pieces_across_calls_that_do_not_wait() {
    let (mut listener, address) = listener();
    let mut stream = TcpStream::connect(address).unwrap();
    for byte in frame::encode(b"hello slow").unwrap() {
        let early = listener.accept(Duration::ZERO, polite).unwrap_err();
        assert_eq!(early.kind(), ErrorKind::TimedOut);
        stream.write_all(&[byte]).unwrap();
    }
    assert_eq!(echo(&mut listener), b"slow");
}

#[test]
fn both_ends_say_that_a_greeting_was_refused() {
    let (mut listener, address) = listener();
    thread::scope(|scope| {
        let calling = scope.spawn(|| connect(&address, b"go away", PATIENCE));
        let mut said = String::new();
        while !calling.is_finished() {
            said += &listener.accept(RETRY_PAUSE, polite).unwrap_err().to_string();
        }
        assert!(said.contains("was refused: it is rude"), "{said}");
        assert_eq!(calling.join().unwrap().unwrap_err().kind(), ErrorKind::Rejected);
    });
}

#[test]
fn a_server_of_another_kind_is_named_and_a_silent_one_times_out() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    thread::scope(|scope| {
        let calling = scope.spawn(|| connect(&address, b"caller", PATIENCE));
        let (mut stream, _) = server.accept().unwrap();
        stream.write_all(b"220 ready\r\n").unwrap();
        let error = calling.join().unwrap().unwrap_err();
        assert!(error.to_string().contains("not an eagerlink program"), "{error}");
    });
    assert_eq!(connect(&address, b"caller", RETRY_PAUSE).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_listener_on_a_name_is_reached_at_each_of_its_addresses() {
    let mut listener = Listener::bind("localhost:0").unwrap();
    let port = listener.local_addr().port();
    meet(&mut listener, &format!("localhost:{port}"));
    meet(&mut listener, &format!("127.0.0.1:{port}"));
}

#[test]
fn hosts_are_taken_as_people_write_them() {
    for (text, meant) in [
        (" 127.0.0.1:7000\n", "127.0.0.1:7000"),
        ("tcp://127.0.0.1:7000", "127.0.0.1:7000"),
        ("[::1]:7000", "[::1]:7000"),
        ("::1:7000", "[::1]:7000"),
        ("[fe80::1%lo]:7000", "[fe80::1%1]:7000"),
    ] {
        assert_eq!(host::to_call(text).unwrap(), [meant.parse().unwrap()], "{text}");
    }
    for text in [":7000", "*:7000", "[::]:7000", ":::7000"] {
        assert!(host::to_listen_on(text).unwrap().iter().all(|it| it.ip().is_unspecified()));
    }
    for text in ["", "7000", "node1", "::1", "[::1]", "fe80::1", ":7000", "a:70000", "a:0", "a:"] {
        let error = host::to_call(text).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("ADDR:PORT"));
    }
}

#[test]
fn a_frame_ends_where_it_says_and_has_a_limit() {
    let longest = frame::encode(&[7; MAX_LEN]).unwrap();
    assert_eq!(Frame::default().read(&longest[..]).unwrap().unwrap().len(), MAX_LEN);
    assert!(frame::encode(&[7; MAX_LEN + 1]).is_err());
    frame::fuzz(b"EGLX\x02\0hi and more");
}
