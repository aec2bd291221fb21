//! A greeting or an answer on the wire: a mark, a 16-bit length, and that many bytes.

use std::io::{self, ErrorKind, Read};

use super::MAX_LEN;
use crate::{Error, Result};

const MARK: &[u8] = b"EGLX";
const HEADER_LEN: usize = MARK.len() + 2;

pub(super) fn encode(content: &[u8]) -> Result<Vec<u8>> {
    match content.len() {
        len @ ..=MAX_LEN => Ok([MARK, &(len as u16).to_le_bytes(), content].concat()),
        len => Err(Error::invalid(format!("a greeting has up to {MAX_LEN} bytes, not {len}"))),
    }
}

/// What has come of a frame so far.
#[derive(Debug, Default)]
pub(super) struct Frame(Vec<u8>);

impl Frame {
    /// Takes what `source` has of the frame and nothing beyond it. Gives the content once it is
    /// whole, `InvalidData` for another protocol, and `UnexpectedEof` if it is cut short.
    pub fn read(&mut self, mut source: impl Read) -> io::Result<Option<Vec<u8>>> {
        loop {
            let missing = self.len()? - self.0.len();
            if missing == 0 {
                return Ok(Some(self.0.split_off(HEADER_LEN)));
            }
            match source.by_ref().take(missing as u64).read_to_end(&mut self.0) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(_) => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    return self.len().map(|_| None);
                }
                Err(cause) => return Err(cause),
            }
        }
    }

    /// The frame's length, as far as it is known.
    fn len(&self) -> io::Result<usize> {
        let content = match self.0.get(MARK.len()..HEADER_LEN) {
            Some(&[low, high]) => u16::from_le_bytes([low, high]).into(),
            _ => 0,
        };
        if content > MAX_LEN || self.0.iter().zip(MARK).any(|(found, mark)| found != mark) {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is not an eagerlink program"));
        }
        Ok(HEADER_LEN + content)
    }
}

/// Whatever reads as a frame is one, and the bytes after it stay unread.
#[cfg(any(fuzzing, test))]
pub fn fuzz(bytes: &[u8]) {
    let mut rest = bytes;
    if let Ok(Some(content)) = Frame::default().read(&mut rest) {
        assert_eq!([&encode(&content).unwrap(), rest].concat(), bytes);
    }
}
