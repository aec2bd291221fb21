//! The ring's own writer and reader under loom, which watches a shadow of each cell.

pub mod memory {
    use std::{cell::RefCell, sync::atomic::Ordering};

    use loom::{cell::UnsafeCell, sync::atomic::AtomicU64};

    use super::super::CELL;

    /// Loom's threads all run on this one.
    type Shadow = (usize, &'static [(UnsafeCell<()>, AtomicU64)]);
    thread_local!(static SHADOW: RefCell<Shadow> = const { RefCell::new((0, &[])) });

    pub fn watch(start: *mut u8, len: usize) {
        let cells = (0..len / CELL).map(|_| Default::default()).collect::<Vec<_>>();
        SHADOW.set((start.addr(), cells.leak()));
    }

    fn cells(start: *mut u8, len: usize) -> &'static [(UnsafeCell<()>, AtomicU64)] {
        let (origin, cells) = SHADOW.with_borrow(|shadow| *shadow);
        &cells[(start.addr() - origin) / CELL..(start.addr() + len - origin).div_ceil(CELL)]
    }

    pub unsafe fn store_word(at: *mut u64, word: u64, ordering: Ordering) {
        // SAFETY: the caller's contract.
        unsafe { at.write(word) };
        cells(at.cast(), 8)[0].1.store(word, ordering);
    }

    pub unsafe fn load_word(at: *mut u64, ordering: Ordering) -> u64 {
        cells(at.cast(), 8)[0].1.load(ordering)
    }

    pub fn note_write(start: *mut u8, len: usize) {
        cells(start, len).iter().for_each(|(bytes, _)| bytes.with_mut(drop));
    }

    pub fn note_read(start: *mut u8, len: usize) {
        cells(start, len).iter().for_each(|(bytes, _)| bytes.with(drop));
    }
}

/// Three packets through two cells, so that one is used again. Credits come back as they do in a
/// ping-pong, by a packet in a ring of the other direction.
#[test]
fn a_payload_is_read_after_it_is_written_and_before_it_is_overwritten() {
    use super::*;
    use crate::transport::lane::credits::Credits;

    type Peek = fn(&Reader) -> Option<Incoming<'static>>;
    struct End(Writer, Reader, Credits, Peek);

    impl End {
        fn send(&mut self, byte: u8) {
            let payload = [byte];
            let packet = Outgoing::eager(0, None, &payload);
            let word = packet.word().stamped(self.2.take_news(), self.0.flag());
            // SAFETY: the rings are leaked.
            unsafe { self.0.store(&packet, word) };
        }

        fn receive(&mut self) -> u8 {
            loop {
                if let Some(packet) = (self.3)(&self.1) {
                    let mut got = Vec::new();
                    assert!(packet.append_to(&mut got));
                    self.0.regain(packet.word.ring_credits()).unwrap();
                    self.2.free_cells(self.1.advance(&packet)).unwrap();
                    return got[0];
                }
                loom::thread::yield_now();
            }
        }
    }

    let model = |peek: Peek| {
        let len = len_of(2);
        let start = vec![0u64; 2 * len / 8].leak().as_mut_ptr().cast::<u8>();
        memory::watch(start, 2 * len);
        let [mut sender, mut receiver] = [(0, len), (len, 0)].map(|(out, back)| {
            let writer = Writer::new((start.expose_provenance() + out) as u64, 2);
            // SAFETY: as above.
            End(writer, unsafe { Reader::new(start.add(back), 2) }, Credits::new(0), peek)
        });
        let sending = loom::thread::spawn(move || {
            for byte in 1..=3 {
                if !sender.0.has_room_for(1) {
                    sender.receive();
                }
                sender.send(byte);
            }
        });
        assert_eq!(receiver.receive(), 1);
        receiver.send(0);
        assert_eq!([receiver.receive(), receiver.receive()], [2, 3]);
        sending.join().unwrap();
    };
    loom::model(move || model(|reader| reader.peek().map(Result::unwrap)));
    loom::model(move || model(|reader| reader.peek_short(Word(0))));
}
