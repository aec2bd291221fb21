//! Moves bytes from a device to itself. That shows faults that no query does, such as an IOMMU
//! or a limit that keeps the adapter from memory.

use std::{net::IpAddr, thread, time::Duration};

use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Buffer, CompletionQueue, Device, QueuePair, Rc, RemoteAccess, Request, Ud,
        cm::{Listener, Route},
    },
};

/// More than one packet at any MTU.
pub(super) const LEN: usize = 5000;
const PATIENCE: Duration = Duration::from_secs(15);
const DEPTH: u32 = 4;

/// Registers memory, writes it by RDMA and sends it, and checks every byte of both.
pub(super) fn move_bytes(device: &Device) -> Result<()> {
    let mut cq = device.completion_queue(4 * DEPTH)?;
    let build = || device.queue_pair::<Rc>().send_depth(DEPTH).receive_depth(DEPTH).build(&cq);
    let (sender, mut receiver) = (build()?, build()?);
    receiver.receive(0, device.buffer(LEN)?)?;
    if !device.capabilities().iwarp {
        let (from, to) = (sender.address(), receiver.address());
        let (mut sender, _receiver) = (sender.connect(&to)?, receiver.connect(&from)?);
        return transfer(device, &mut sender, &mut cq);
    }
    let (mut listener, route) = own_route(device)?;
    let (connected, accepted) = thread::scope(|scope| {
        let accept = || listener.next_request(PATIENCE)?.accept(receiver, &[], PATIENCE);
        let accepting = scope.spawn(accept);
        (route.connect(sender, &[], PATIENCE), accepting.join())
    });
    let mut connection = connected?;
    let _receiver = accepted.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    transfer(device, connection.queue_pair_mut(), &mut cq)
}

/// iWARP connects only by IP address, so this finds one of the host's that is on `device`.
fn own_route(device: &Device) -> Result<(Listener, Route)> {
    let interfaces = if_addrs::get_if_addrs().map_err(|it| Error::os("list IP addresses", it))?;
    let try_address = |address: IpAddr| {
        let listener = Listener::bind((address, 0)).ok()?;
        let route = Route::resolve(listener.local_addr(), PATIENCE).ok()?;
        (route.device_name() == device.name()).then_some((listener, route))
    };
    interfaces.iter().find_map(|interface| try_address(interface.ip())).ok_or_else(|| {
        let advice = "give its interface one with `ip addr add` (`rdma link` names it)";
        Error::new(ErrorKind::Unavailable, format!("rdma_cm finds no IP address on it; {advice}"))
    })
}

/// Sends the longest datagram, checks every byte, and returns their number.
pub(super) fn send_datagram(device: &Device) -> Result<usize> {
    let (mut cq, len) = (device.completion_queue(2 * DEPTH)?, device.mtu().bytes() as usize);
    let qp = device.queue_pair::<Ud>().send_depth(DEPTH).receive_depth(DEPTH).build(&cq)?;
    let mut qp = qp.activate()?;
    qp.receive(0, device.buffer(len)?)?;
    let to = qp.destination(&qp.address())?;
    qp.post(Request::send_to(filled(device, len)?, &to))?;
    await_intact(&mut cq, 2, len).map(|()| len)
}

fn transfer(device: &Device, sender: &mut QueuePair<Rc>, cq: &mut CompletionQueue) -> Result<()> {
    let target = device.expose(LEN, RemoteAccess::WRITE)?;
    sender.post(Request::write(filled(device, LEN)?, target.remote()))?;
    // The send's arrival shows that the write has landed.
    sender.post(Request::send(filled(device, LEN)?))?;
    await_intact(cq, 3, LEN)?;
    let mut written = vec![0; LEN];
    target.read(0, &mut written)?;
    check(&written, LEN)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

fn filled(device: &Device, len: usize) -> Result<Buffer> {
    let mut buffer = device.buffer(len)?;
    buffer.extend_from_slice(&pattern(len)).map(|()| buffer)
}

fn await_intact(cq: &mut CompletionQueue, completions: usize, len: usize) -> Result<()> {
    (0..completions).try_for_each(|_| {
        let completion = cq.wait(PATIENCE)?;
        completion.result()?;
        check(completion.into_buffer().as_deref().unwrap_or_default(), len)
    })
}

fn check(bytes: &[u8], len: usize) -> Result<()> {
    let problem = "the bytes that arrived are not those that were sent; check the adapter's \
                   firmware and the IOMMU's settings";
    (bytes == pattern(len)).then_some(()).ok_or_else(|| Error::new(ErrorKind::Io, problem))
}
