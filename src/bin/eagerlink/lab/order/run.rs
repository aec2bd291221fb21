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
use serde_json::{Value, json};

use super::{
    COMMAND, Plan,
    probe::{Liveness, Reader, Unconnected, Writer},
    report::Findings,
};
use crate::{
    common::{
        dialogue::{Dialogue, Listener, PATIENCE, bytes, garbled, number},
        progress,
    },
    lab::record::{describe, setup},
};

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
    let (writer, reader) = (Unconnected::new(here)?, Unconnected::new(there)?);
    let reader_address = reader.address();
    let mut reader = reader.into_reader(&writer.address(), plan.memory())?;
    let mut writer = writer.into_writer(&reader_address, reader.target())?;
    let torn = match here.is_simulated() {
        true => in_turns(&mut writer, &mut reader, &plan)?,
        false => side_by_side(&mut writer, &mut reader, &plan)?,
    };
    Ok(Findings { setup: setup(&describe(here), &describe(there)), plan, torn })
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

fn numbers(message: &Value, key: &str) -> Result<Vec<u64>> {
    serde_json::from_value(message[key].clone()).map_err(|_| garbled(key))
}

pub fn connect(device: &Device, address: &str, plan: Plan) -> Result<Findings> {
    let writer = Unconnected::new(device)?;
    let proposal = json!({
        "sizes": plan.sizes,
        "offsets": plan.offsets,
        "iters": plan.iters,
        "address": writer.address().to_bytes().to_vec(),
        "end": describe(device),
    });
    let dialogue = Dialogue::connect(address, COMMAND, &proposal)?;
    let write = || {
        let answer = dialogue.hear(PATIENCE)?;
        let target = bytes(&answer, "memory")?.try_into().map(|it| RemoteMemory::from_bytes(&it));
        let target = target.ok().filter(|it| it.len() == plan.memory() as u64);
        let reader = QpAddress::from_bytes(&bytes(&answer, "address")?)?;
        let mut writer = writer.into_writer(&reader, target.ok_or_else(|| garbled("memory"))?)?;
        dialogue.say(&json!("ready"))?;
        write_all(&mut writer, &plan, &|| dialogue.hear_within(Duration::ZERO).map(drop))?;
        let torn = numbers(&dialogue.hear(4 * PATIENCE)?, "torn")?;
        if torn.len() != plan.cases().count() || torn.iter().any(|&torn| torn > plan.iters) {
            return Err(garbled("torn"));
        }
        Ok((setup(&describe(device), &answer["end"]), torn))
    };
    let (setup, torn) = dialogue.share(write())?;
    Ok(Findings { setup, plan, torn })
}

pub fn listen(device: &Device, address: &str) -> Result<Findings> {
    let ((plan, writer, end), line) = Listener::bind(address, COMMAND)?.accept(|asked| {
        let (sizes, offsets) = (numbers(asked, "sizes")?, numbers(asked, "offsets")?);
        let plan = Plan::new(sizes, offsets, number(asked, "iters")?)?;
        Ok((plan, QpAddress::from_bytes(&bytes(asked, "address")?)?, asked["end"].clone()))
    })?;
    let dialogue = line.open()?;
    let read = || {
        let reader = Unconnected::new(device)?;
        let address = reader.address().to_bytes().to_vec();
        let mut reader = reader.into_reader(&writer, plan.memory())?;
        let memory = reader.target().to_bytes().to_vec();
        dialogue.ask(&json!({ "address": address, "memory": memory, "end": describe(device) }))?;
        let torn =
            read_all(&mut reader, &plan, &|| dialogue.hear_within(Duration::ZERO).map(drop))?;
        dialogue.say(&json!({ "torn": torn }))?;
        Ok(Findings { setup: setup(&end, &describe(device)), plan, torn })
    };
    dialogue.share(read())
}
