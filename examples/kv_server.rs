//! A key-value server of four threads, which its clients find by multicast.
//!
//! `kv_server [SERVER_DEVICE [CLIENT_DEVICE]]` runs the server and four clients that check it, on
//! `sim` by default. `-` for a device leaves that side to another process. A put is a send with
//! the key as immediate data, and a get is an RDMA read.

use std::{collections::HashMap, env, sync::Arc, thread, time::Duration};

use eagerlink::{Error, ErrorKind, Result, units::Lid, verbs::*};

const THREADS: u32 = 4;
const KEYS: u32 = 256;
const VALUE: usize = 60;
const TIMEOUT: Duration = Duration::from_secs(20);

/// Joins the servers' group: to hear it if this is a `member`, and else only to send to it.
fn join(ud: &mut QueuePair<Ud>, member: bool) -> Result<Destination> {
    let join = if member { QueuePair::join_multicast } else { QueuePair::join_multicast_to_send };
    match join(ud, "239.1.2.7".parse()?, TIMEOUT) {
        // Without rdma_cm, rely on a group that the subnet manager has been told to route.
        Err(error) if error.kind() == ErrorKind::Unavailable && ud.device().lid().get() != 0 => {
            let (group, lid) = ("ff12:401b:ffff::f01:207".parse()?, Lid::new(0xc001));
            if member {
                ud.attach_multicast(group, lid)?;
            }
            ud.multicast_destination(group, lid)
        }
        joined => joined,
    }
}

/// One thread of the server. It serves the clients whose number falls to it.
fn serve(device: &Device, index: u32, table: &ExposedMemory, puts: &Puts) -> Result<()> {
    let mut cq = device.completion_queue(4096)?;
    let mut ud = device.queue_pair::<Ud>().build(&cq)?.activate()?;
    (0..16).try_for_each(|_| Ok::<_, Error>(ud.receive(0, device.buffer(4096)?)?))?;
    join(&mut ud, true)?;
    let (mut clients, mut numbers) = (HashMap::<u32, QueuePair<Rc>>::new(), HashMap::new());
    loop {
        let done = cq.wait(Duration::MAX)?;
        let (number, word) = (done.qp_number(), done.immediate().unwrap_or(0));
        let mut answer = || -> Result<()> {
            done.result()?;
            let Some(request) = done.buffer() else { return Ok(()) };
            if let Some(client) = clients.get_mut(&number) {
                let place = word as usize * VALUE;
                table.write(place, &request[..])?;
                client.post(Request::send(table.slice(place..place + request.len())?))?;
            } else if number == ud.number() && word % THREADS == index {
                // A client asks until it hears, so this may be the second time.
                let peer = QpAddress::from_bytes(request)?;
                if !numbers.get(&peer).is_some_and(|number| clients.contains_key(number)) {
                    let qp = device.queue_pair().send_depth(4).shared_receives(puts).build(&cq)?;
                    numbers.insert(peer, qp.number());
                    clients.insert(qp.number(), qp.connect(&peer)?);
                }
                let (qp, table) = (clients[&numbers[&peer]].address(), table.remote());
                let offer = [&table.to_bytes()[..], &qp.to_bytes()].concat();
                ud.post(Request::send_to(Inline(&offer), &ud.reply_to(&done)?))?;
            }
            Ok(())
        };
        if let Err(error) = answer() {
            eprintln!("thread {index}: {error}");
            clients.remove(&number);
        }
        match done.into_buffer() {
            Some(buffer) if number == ud.number() => ud.receive(0, buffer)?,
            Some(buffer) => puts.receive(0, buffer)?,
            None => {}
        }
    }
}

type Puts = SharedReceiveQueue<Rc>;

/// Finds a server, and checks that it gives back the values of this client's share of the keys.
fn client(device: &Device, index: u32) -> Result<()> {
    let mut cq = device.completion_queue(256)?;
    let mut ud = device.queue_pair::<Ud>().build(&cq)?.activate()?;
    let (servers, qp) = (join(&mut ud, false)?, device.queue_pair::<Rc>().build(&cq)?);
    ud.receive(0, device.buffer(4096)?)?;
    let (hello, give_up) = (qp.address().to_bytes(), device.now() + TIMEOUT);
    let offer = loop {
        ud.post(Request::send_to(Inline(&hello), &servers).immediate(index).unsignalled())?;
        match cq.wait(Duration::from_millis(200)) {
            Err(error) if error.kind() == ErrorKind::TimedOut && device.now() < give_up => {}
            answer => break answer?,
        }
    };
    offer.result()?;
    let garbled = || Error::new(ErrorKind::PeerFailed, "the server gave a wrong answer");
    let offer = offer.into_buffer().ok_or_else(garbled)?;
    let (table, server) = offer.split_first_chunk().ok_or_else(garbled)?;
    let (table, mut qp) =
        (RemoteMemory::from_bytes(table), qp.connect(&QpAddress::from_bytes(server)?)?);

    let pool = device.buffer_pool(1, VALUE)?;
    for key in (index..KEYS).step_by(THREADS as usize) {
        let value = format!("{key:.>VALUE$}");
        let place = u64::from(key) * VALUE as u64;
        let place = table.slice(place..place + VALUE as u64).ok_or_else(garbled)?;
        for get in [false, true] {
            let buffer = pool.take().expect("the last completion gave it back");
            if get {
                qp.post(Request::read(buffer, place))?;
            } else {
                qp.receive(0, buffer)?;
                qp.post(Request::send(Inline(value.as_bytes())).immediate(key).unsignalled())?;
            }
            let done = cq.wait(TIMEOUT)?;
            done.result()?;
            done.buffer().filter(|it| it[..] == *value.as_bytes()).ok_or_else(garbled)?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let server = env::args().nth(1).unwrap_or("sim".into());
    let clients = env::args().nth(2).unwrap_or(server.clone());
    let mut threads = Vec::new();
    if server != "-" {
        let device = Device::open(&server)?;
        let table = Arc::new(device.expose(KEYS as usize * VALUE, RemoteAccess::READ)?);
        let (puts, pool) = (device.shared_receive_queue(64, 1)?, device.buffer_pool(64, VALUE)?);
        std::iter::from_fn(|| pool.take()).try_for_each(|buffer| puts.receive(0, buffer))?;
        for index in 0..THREADS {
            let (device, table, puts) = (device.clone(), table.clone(), puts.clone());
            let serve = move || serve(&device, index, &table, &puts);
            threads.push(thread::spawn(move || serve().inspect_err(|error| eprintln!("{error}"))));
        }
    }
    if clients != "-" {
        let device = Device::open(&clients)?;
        let start = |(index, device)| thread::spawn(move || client(&device, index));
        threads = (0..THREADS).zip(std::iter::repeat(device)).map(start).collect();
    }
    threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))?;
    println!("{THREADS} clients put and got {KEYS} values");
    Ok(())
}
