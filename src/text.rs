//! The text of a file that a user brings.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads UTF-8, or UTF-16 behind a byte-order mark, as valid UTF-8. Other bytes, such as a Latin-1
/// name in a comment, become replacement characters.
pub(crate) fn decode(bytes: impl Read) -> impl Read {
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes)
}
