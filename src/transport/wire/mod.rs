//! What crosses between endpoints, and the names that messages go by.

mod address;
mod contact;
mod message;
mod packet;
mod reader;
mod signal;

pub(super) use self::contact::{Contact, Place};
pub(super) use self::message::Mode;
pub use self::{
    address::Address,
    message::{Envelope, Match, PeerId, Status},
    packet::{Flag, Header, Incoming, Kind, Outgoing, Throttle, Word},
    reader::Reader,
    signal::{Announcement, RemoteMemory, Signal, Terms, Way},
};

/// Changes whenever two builds could misread each other.
pub const WIRE_VERSION: u8 = 2;
/// The most payload in one packet.
pub const SEGMENT: usize = 8192;
/// The room that any packet fits in, in whole cache lines.
pub const PACKET_ROOM: usize = SEGMENT + 64;

/// Why a peer's packet cannot be right.
pub type Violation = &'static str;
