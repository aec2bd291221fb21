//! The writer and the reader in one thread, in two threads, or in two processes.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use eagerlink::{
    Error, ErrorKind, Result,
    verbs::{Device, QpAddress, RemoteMemory},
};
use serde::{Deserialize, Serialize};

use super::{
    plan::Plan,
    probe::{Liveness, Reader, Unconnected, Writer},
    report::Findings,
};
use crate::{
    common::{
        End,
        dialogue::{Dialogue, Listener, PATIENCE, garbled, parse},
        progress,
        section::placement,
    },
    lab::record::Setup,
};

const COMMAND: &str = "lab order";

fn write_all(writer: &mut Writer, plan: &Plan, alive: Liveness<'_>) -> Result<()> {
    let bar = progress(COMMAND, Some(plan.messages()));
    plan.count(|case, index| {
        bar.inc(1);
        writer.write(case, index, alive).map(|()| false)
    })?;
    Ok(())
}

fn read_all(reader: &mut Reader, plan: &Plan, alive: Liveness<'_>) -> Result<Vec<u64>> {
    plan.count(|case, index| {
        reader.invite(case, index)?;
        reader.watch(case, index, alive)
    })
}

pub fn local((here, there): &(Device, Device), plan: Plan) -> Result<Findings> {
    let (here, there) = if plan.reverse { (there, here) } else { (here, there) };
    let (writer, reader) = (Unconnected::new(here)?, Unconnected::new(there)?);
    let reader_address = reader.address();
    let mut reader = reader.into_reader(&writer.address(), plan.memory())?;
    let mut writer = writer.into_writer(&reader_address, reader.target())?;
    let torn = match here.is_simulated() {
        true => in_turns(&mut writer, &mut reader, &plan)?,
        false => side_by_side(&mut writer, &mut reader, &plan)?,
    };
    let setup = Setup::new(End::of(here), End::of(there));
    Ok(Findings { setup, placement: placement(there)?, plan, torn })
}

/// One thread keeps a simulated run repeatable.
fn in_turns(writer: &mut Writer, reader: &mut Reader, plan: &Plan) -> Result<Vec<u64>> {
    let bar = progress(COMMAND, Some(plan.messages()));
    plan.count(|case, index| {
        bar.inc(1);
        reader.invite(case, index)?;
        writer.write(case, index, &|| Ok(()))?;
        reader.watch(case, index, &|| Ok(()))
    })
}

/// A software device may do the write inside the post, so the reader needs a thread of its own.
fn side_by_side(writer: &mut Writer, reader: &mut Reader, plan: &Plan) -> Result<Vec<u64>> {
    let failed = AtomicBool::new(false);
    let fail = |_: &Error| failed.store(true, Ordering::Relaxed);
    let alive = || match failed.load(Ordering::Relaxed) {
        true => Err(Error::new(ErrorKind::Cancelled, "the other end failed")),
        false => Ok(()),
    };
    thread::scope(|threads| {
        let reading = threads.spawn(|| read_all(reader, plan, &alive).inspect_err(fail));
        let written = write_all(writer, plan, &alive).inspect_err(fail);
        let read = reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match written {
            Err(error) if error.kind() != ErrorKind::Cancelled => Err(error),
            _ => read,
        }
    })
}

/// What each of two processes tells the other first.
#[derive(Serialize, Deserialize)]
struct Introduction {
    address: Vec<u8>,
    end: End,
    placement: String,
}

/// This end of a run between two processes.
type Own = (Unconnected, Introduction);

fn prepare(device: &Device) -> Result<Own> {
    let own = Unconnected::new(device)?;
    let address = own.address().to_bytes().into();
    Ok((own, Introduction { address, end: End::of(device), placement: placement(device)? }))
}

pub fn connect(device: &Device, address: &str, plan: Plan) -> Result<Findings> {
    let own = prepare(device)?;
    let dialogue = Dialogue::connect(address, COMMAND, &(&plan, &own.1))?;
    let (other, role) = (dialogue.expect(PATIENCE), if plan.reverse { read } else { write });
    dialogue.share(other.and_then(|other| role(&dialogue, own, other, plan)))
}

pub fn listen(device: &Device, address: &str) -> Result<Findings> {
    let own = prepare(device)?;
    let ((plan, other), line) = Listener::bind(address, COMMAND)?.accept(|asked| {
        let (plan, other): (Plan, Introduction) = parse(asked)?;
        plan.check().and(QpAddress::from_bytes(&other.address)).map(|_| (plan, other))
    })?;
    let (dialogue, role) = (line.open()?, if plan.reverse { write } else { read });
    dialogue.say(&own.1)?;
    dialogue.share(role(&dialogue, own, other, plan))
}

fn write(dialogue: &Dialogue, (own, me): Own, other: Introduction, plan: Plan) -> Result<Findings> {
    let target = Some(RemoteMemory::from_bytes(&dialogue.expect(PATIENCE)?));
    let target = target.filter(|it| it.len() == plan.memory() as u64);
    let reader = QpAddress::from_bytes(&other.address)?;
    let mut writer = own.into_writer(&reader, target.ok_or_else(|| garbled("memory"))?)?;
    dialogue.say(&"ready")?;
    write_all(&mut writer, &plan, &|| dialogue.hear_within(Duration::ZERO).map(drop))?;
    let torn: Vec<u64> = dialogue.expect(4 * PATIENCE)?;
    if torn.len() != plan.cases().count() || torn.iter().any(|&torn| torn > plan.iters) {
        return Err(garbled("torn"));
    }
    Ok(Findings { setup: Setup::new(me.end, other.end), placement: other.placement, plan, torn })
}

fn read(dialogue: &Dialogue, (own, me): Own, other: Introduction, plan: Plan) -> Result<Findings> {
    let mut reader = own.into_reader(&QpAddress::from_bytes(&other.address)?, plan.memory())?;
    let _ready: String = dialogue.ask(&reader.target().to_bytes())?;
    let torn = read_all(&mut reader, &plan, &|| dialogue.hear_within(Duration::ZERO).map(drop))?;
    dialogue.say(&torn)?;
    Ok(Findings { setup: Setup::new(other.end, me.end), placement: me.placement, plan, torn })
}
