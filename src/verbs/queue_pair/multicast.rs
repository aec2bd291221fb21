//! Multicast groups.

use std::{net::Ipv6Addr, time::Duration};

use super::{Destination, Joined, QueuePair, Ud};
use crate::{
    Error, ErrorKind, Result,
    units::{Gid, Lid},
    verbs::{
        PortAddress,
        raw::{Join, MULTICAST_QPN},
    },
};

impl<S> QueuePair<Ud, S> {
    /// Joins a multicast group through rdma_cm, receives its datagrams from now on, and returns the
    /// way to its members. `group` is an IP multicast address such as `239.1.2.5`, or an MGID.
    ///
    /// Members hear each other if they have one Q_Key; librdmacm gives its own queue pairs
    /// `0x01234567`. The queue pair stays a member until it leaves or is dropped.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) without rdma_cm, or without an IP address on the
    /// port's interface, and [`TimedOut`](ErrorKind::TimedOut) if the subnet does not answer.
    #[doc(alias = "rdma_join_multicast")]
    pub fn join_multicast(&mut self, group: Gid, timeout: Duration) -> Result<Destination> {
        self.join(group, false, timeout)
    }

    /// As [`join_multicast`](Self::join_multicast), for sending alone: the group's traffic is not
    /// routed here.
    pub fn join_multicast_to_send(&mut self, group: Gid, timeout: Duration) -> Result<Destination> {
        self.join(group, true, timeout)
    }

    /// Undoes the joins of `group`.
    pub fn leave_multicast(&mut self, group: Gid) -> Result<()> {
        if !self.memberships.iter().any(|it| it.group == group) {
            let (number, name) = (self.number(), self.device().name());
            let message = format!("queue pair {number:#x} of {name} has not joined {group}");
            return Err(Error::invalid(message));
        }
        if let Some(it) = self.memberships.iter().find(|it| it.group == group && !it.send_only) {
            self.queues.raw().detach_multicast(it.membership.gid, it.membership.lid)?;
        }
        self.memberships.retain(|it| it.group != group);
        Ok(())
    }

    fn join(&mut self, group: Gid, send_only: bool, timeout: Duration) -> Result<Destination> {
        self.check_multicast()?;
        if !Ipv6Addr::from(group).to_canonical().is_multicast() {
            let message = format!("{group} is no multicast group: use 224.0.0.0/4 or ff00::/8");
            return Err(Error::invalid(message));
        }
        let same = |it: &&Joined| it.group == group && it.send_only == send_only;
        if let Some(Joined { membership, .. }) = self.memberships.iter().find(same) {
            return self.multicast_destination(membership.gid, membership.lid);
        }
        let (port, source) = (self.device().port_number(), self.device().gid());
        let request = Join { port, source, group, send_only, timeout };
        let membership = self.device().context().join(&request)?;
        let destination = self.multicast_destination(membership.gid, membership.lid)?;
        if !send_only {
            self.attach_multicast(membership.gid, membership.lid)?;
        }
        self.memberships.push(Joined { group, send_only, membership });
        Ok(destination)
    }

    /// The way to every member of a multicast group that has this queue pair's Q_Key. `lid` is
    /// the group's on InfiniBand, and 0 elsewhere.
    pub fn multicast_destination(&self, group: Gid, lid: Lid) -> Result<Destination> {
        self.check_multicast()?;
        let path = self.options.path(self.device(), &PortAddress::new(lid, group));
        self.resolve(self.device().with_source_for(path)?, MULTICAST_QPN, self.options.qkey)
    }

    /// Receives the datagrams of a group that reaches the port already, because something else has
    /// joined it. Otherwise use [`join_multicast`](Self::join_multicast).
    pub fn attach_multicast(&mut self, group: Gid, lid: Lid) -> Result<()> {
        self.check_multicast()?;
        self.queues.raw().attach_multicast(group, lid)
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast). Dropping the queue pair does so too.
    pub fn detach_multicast(&mut self, group: Gid, lid: Lid) -> Result<()> {
        self.queues.raw().detach_multicast(group, lid)
    }

    fn check_multicast(&self) -> Result<()> {
        if self.device().attributes().multicast {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("{} has no multicast", self.device().name()),
        ))
    }
}
