//! Messages from and into slices of plain values, and lists of slices.

use std::{
    io::{IoSlice, IoSliceMut, Read},
    time::Duration,
};

use bytemuck::{NoUninit, Pod};

use super::{Endpoint, blocking};
use crate::{
    Error, Result,
    transport::wire::{Envelope, Match, Status},
};

impl Endpoint {
    /// As [`Endpoint::send_with`], for numbers or plain structs. They go as they lie in memory.
    #[inline]
    pub fn send_values<T: NoUninit>(
        &mut self,
        envelope: Envelope,
        values: &[T],
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.send_with(envelope, bytemuck::cast_slice(values), timeout)
    }

    /// As [`Endpoint::recv_timeout`], and gives the number of values too.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the message ends within a value. Its bytes
    /// are in `values`, and the error has its [`status`](Error::status).
    #[inline]
    pub fn recv_values<T: Pod>(
        &mut self,
        wanted: Match,
        values: &mut [T],
        timeout: Option<Duration>,
    ) -> Result<(Status, usize)> {
        let bytes = bytemuck::cast_slice_mut(values);
        let status = blocking::recv(&mut *self.waiter()?, &wanted, bytes, timeout)?;
        let (Status { peer, len, .. }, size) = (status, size_of::<T>().max(1));
        if !len.is_multiple_of(size) {
            let message =
                format!("the {len} bytes from {peer} are no whole values of {size} bytes");
            return Err(Error::invalid(message).about_message(status));
        }
        Ok((status, len / size))
    }

    /// Sends `parts` as one message, which any receive takes. Several are copied together first.
    pub fn send_vectored(
        &mut self,
        envelope: Envelope,
        parts: &[IoSlice<'_>],
        timeout: Option<Duration>,
    ) -> Result<()> {
        if let [whole] = parts {
            return self.send_with(envelope, whole, timeout);
        }
        let mut whole = room_for(parts.iter().map(|part| part.len()))?;
        parts.iter().for_each(|part| whole.extend_from_slice(part));
        self.send_with(envelope, &whole, timeout)
    }

    /// As [`Endpoint::recv_vec`], with the length of all `parts` as its limit, and fills them in turn.
    pub fn recv_vectored(
        &mut self,
        wanted: Match,
        parts: &mut [IoSliceMut<'_>],
        timeout: Option<Duration>,
    ) -> Result<Status> {
        let room = parts.iter().map(|part| part.len()).sum();
        let (status, whole) = self.recv_vec(wanted, room, timeout)?;
        // The limit has made sure that all of it fits.
        let _ = whole.as_slice().read_vectored(parts);
        Ok(status)
    }
}

/// The same slice may be given many times, so the sum can pass what memory holds.
fn room_for(lengths: impl Iterator<Item = usize>) -> Result<Vec<u8>> {
    let (len, mut bytes) = (lengths.fold(0, usize::saturating_add), Vec::new());
    let reserved = bytes.try_reserve_exact(len);
    reserved.map(|()| bytes).map_err(|_| Error::out_of_memory(format!("gather {len} bytes")))
}
