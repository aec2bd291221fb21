//! Who is to be woken by what: mailboxes of events, waiters on them, and background tasks.

use std::{collections::VecDeque, sync::Arc};

use super::{
    agenda::{Agenda, Happening, NEVER, Nanos, Timer},
    table::{Id, Table},
};
use crate::{
    Result,
    provider::{attributes::Event, real_time::EventFd, schedule::Task},
};

/// A task that still has work after a run waits this long, so that it cannot stop the clock.
const TASK_REST: Nanos = 1_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notice {
    /// On a completion channel, from this queue.
    Completion(Id),
    Async(Event),
}

/// The state of a descriptor, which exists only if somebody has asked for it.
#[derive(Default)]
struct Flag {
    raised: bool,
    fd: Option<Arc<EventFd>>,
}

impl Flag {
    /// Returns whether it changed.
    fn set(&mut self, raised: bool) -> bool {
        let changed = std::mem::replace(&mut self.raised, raised) != raised;
        match &self.fd {
            Some(fd) if changed && raised => fd.set(),
            Some(fd) if changed => fd.clear(),
            _ => {}
        }
        changed
    }
}

/// A completion channel, or an adapter's asynchronous events.
#[derive(Default)]
struct Mailbox {
    notices: VecDeque<Notice>,
    watchers: Vec<Id>,
    flag: Flag,
}

struct Waiter {
    mailboxes: Vec<Id>,
    /// How many of them hold something.
    full: usize,
    woken: bool,
    alarm: Nanos,
    alarm_timer: Timer,
    alarm_rang: bool,
    tasks: Vec<Id>,
    flag: Flag,
}

impl Waiter {
    fn ready(&self) -> bool {
        self.woken || self.full > 0
    }
}

struct Background {
    task: Arc<dyn Task>,
    waiter: Id,
    due: Nanos,
    timer: Timer,
    /// It is in line to run, or running.
    busy: bool,
}

/// What has a descriptor.
#[derive(Clone, Copy)]
pub(super) enum Pollable {
    Mailbox(Id),
    Waiter(Id),
}

#[derive(Default)]
pub(super) struct Wakeups {
    mailboxes: Table<Mailbox>,
    waiters: Table<Waiter>,
    tasks: Table<Background>,
    runnable: VecDeque<Id>,
    pub descriptors: usize,
    /// A sleeping thread has something new to look at.
    pub stirred: bool,
}

impl Wakeups {
    pub fn add_mailbox(&mut self) -> Result<Id> {
        self.mailboxes.insert(Mailbox::default())
    }

    pub fn remove_mailbox(&mut self, id: Id) {
        if let Some(mailbox) = self.mailboxes.remove(id) {
            self.close(&mailbox.flag);
        }
    }

    pub fn post(&mut self, id: Id, notice: Notice) {
        self.mailboxes[id].notices.push_back(notice);
        self.mailbox_changed(id);
    }

    pub fn take(&mut self, id: Id) -> Option<Notice> {
        let notice = self.mailboxes[id].notices.pop_front()?;
        self.mailbox_changed(id);
        Some(notice)
    }

    pub fn retract(&mut self, id: Id, notice: Notice) {
        self.mailboxes[id].notices.retain(|held| *held != notice);
        self.mailbox_changed(id);
    }

    fn mailbox_changed(&mut self, id: Id) {
        let mailbox = &mut self.mailboxes[id];
        let full = !mailbox.notices.is_empty();
        if mailbox.flag.set(full) {
            for id in mailbox.watchers.clone() {
                let waiter = &mut self.waiters[id];
                waiter.full = if full { waiter.full + 1 } else { waiter.full - 1 };
                self.waiter_changed(id);
            }
        }
    }

    pub fn add_waiter(&mut self, mailboxes: Vec<Id>) -> Result<Id> {
        let id = self.waiters.insert(Waiter {
            full: mailboxes.iter().filter(|&&id| self.mailboxes[id].flag.raised).count(),
            mailboxes,
            woken: false,
            alarm: NEVER,
            alarm_timer: Timer::IDLE,
            alarm_rang: false,
            tasks: Vec::new(),
            flag: Flag::default(),
        })?;
        for &mailbox in &self.waiters[id].mailboxes {
            self.mailboxes[mailbox].watchers.push(id);
        }
        self.waiter_changed(id);
        Ok(id)
    }

    pub fn remove_waiter(&mut self, id: Id) {
        let Some(waiter) = self.waiters.remove(id) else { return };
        self.close(&waiter.flag);
        for mailbox in waiter.mailboxes {
            self.mailboxes[mailbox].watchers.retain(|&watcher| watcher != id);
        }
    }

    pub fn wake(&mut self, id: Id) {
        self.waiters[id].woken = true;
        self.waiter_changed(id);
    }

    /// Whether a wait ends now. It uses up a wake.
    pub fn take_ready(&mut self, id: Id) -> bool {
        let waiter = &mut self.waiters[id];
        let ready = waiter.ready();
        if std::mem::take(&mut waiter.woken) {
            self.waiter_changed(id);
        }
        ready
    }

    pub fn set_alarm(&mut self, agenda: &mut Agenda, id: Id, at: Nanos) {
        self.waiters[id].alarm = at;
        self.alarm(agenda, id);
    }

    pub fn alarm(&mut self, agenda: &mut Agenda, id: Id) {
        let Some(waiter) = self.waiters.get_mut(id) else { return };
        waiter.alarm_timer.fired(agenda.now);
        waiter.alarm_rang = waiter.alarm <= agenda.now;
        if !waiter.alarm_rang {
            waiter.alarm_timer.set(agenda, waiter.alarm, Happening::Alarm(id));
        }
        waiter.flag.set(waiter.ready() || waiter.alarm_rang);
    }

    fn waiter_changed(&mut self, id: Id) {
        let waiter = &mut self.waiters[id];
        waiter.flag.set(waiter.ready() || waiter.alarm_rang);
        if waiter.ready() {
            self.stirred = true;
            for task in waiter.tasks.clone() {
                self.make_runnable(task);
            }
        }
    }

    pub fn attach(&mut self, to: Pollable, fd: Arc<EventFd>) {
        let flag = match to {
            Pollable::Mailbox(id) => &mut self.mailboxes[id].flag,
            Pollable::Waiter(id) => &mut self.waiters[id].flag,
        };
        if flag.raised {
            fd.set();
        }
        flag.fd = Some(fd);
        self.descriptors += 1;
    }

    fn close(&mut self, flag: &Flag) {
        if flag.fd.is_some() {
            self.descriptors -= 1;
            self.stirred = true;
        }
    }

    pub fn add_task(&mut self, waiter: Id, task: Arc<dyn Task>) -> Result<Id> {
        let background = Background { task, waiter, due: NEVER, timer: Timer::IDLE, busy: false };
        let id = self.tasks.insert(background)?;
        self.waiters[waiter].tasks.push(id);
        self.make_runnable(id);
        Ok(id)
    }

    /// The caller drops the result with the fabric unlocked, because it may own queue pairs.
    pub fn remove_task(&mut self, id: Id) -> Option<Arc<dyn Task>> {
        let background = self.tasks.remove(id)?;
        self.waiters[background.waiter].tasks.retain(|&task| task != id);
        Some(background.task)
    }

    fn make_runnable(&mut self, id: Id) {
        if !std::mem::replace(&mut self.tasks[id].busy, true) {
            self.runnable.push_back(id);
            self.stirred = true;
        }
    }

    pub fn task_timer(&mut self, agenda: &mut Agenda, id: Id) {
        let Some(background) = self.tasks.get_mut(id) else { return };
        background.timer.fired(agenda.now);
        if background.due <= agenda.now {
            self.make_runnable(id);
        } else {
            background.timer.set(agenda, background.due, Happening::TaskTimer(id));
        }
    }

    pub fn start_task(&mut self) -> Option<(Id, Arc<dyn Task>)> {
        loop {
            let id = self.runnable.pop_front()?;
            if let Some(background) = self.tasks.get(id) {
                let task = background.task.clone();
                self.take_ready(background.waiter);
                return Some((id, task));
            }
        }
    }

    pub fn end_task(&mut self, agenda: &mut Agenda, id: Id, asked_for: Nanos) {
        let Some(background) = self.tasks.get_mut(id) else { return };
        let rested = agenda.now + TASK_REST;
        background.busy = false;
        background.due = match self.waiters[background.waiter].ready() {
            false if asked_for > agenda.now => asked_for,
            _ => rested,
        };
        background.timer.set(agenda, background.due, Happening::TaskTimer(id));
    }
}
