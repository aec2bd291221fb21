//! A TUN device, and the system calls around it that the standard library lacks.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, Read, Write},
    mem,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::{fs::OpenOptionsExt, net::UnixDatagram},
    },
    time::Duration,
};

use eagerlink::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, poll};

use crate::common::dialogue::failed;

/// Carries bare IP packets. It keeps working in whichever network namespace it is moved to.
pub struct Tun {
    file: File,
    name: String,
}

/// For clap: a name that the kernel takes as it is.
pub fn parse_name(name: &str) -> Result<String, &'static str> {
    let plain = name.chars().all(|c| c.is_ascii_graphic() && !"/:%".contains(c));
    match plain && (1..libc::IFNAMSIZ).contains(&name.len()) && name != "." && name != ".." {
        true => Ok(name.into()),
        false => Err("an interface name has 1 to 15 ASCII characters, and no space, /, : or %"),
    }
}

impl Tun {
    /// `name` has passed [`parse_name`].
    pub fn create(name: &str) -> Result<Self> {
        let create = || {
            let mut options = File::options();
            let file = options
                .read(true)
                .write(true)
                .custom_flags(libc::O_NONBLOCK)
                .open("/dev/net/tun")?;
            let tun = Self { file, name: name.into() };
            let mut request = tun.request();
            request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
            // SAFETY: this command takes an `ifreq`.
            check(unsafe { libc::ioctl(tun.file.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
            Ok(tun)
        };
        create().map_err(|cause: io::Error| {
            let advice = match cause.raw_os_error() {
                Some(libc::EPERM | libc::EACCES) => "; that takes root, or CAP_NET_ADMIN",
                Some(libc::ENOENT | libc::ENODEV) => "; load the driver with `modprobe tun`",
                Some(libc::EBUSY | libc::EINVAL) => "; the name is in use",
                _ => "",
            };
            let message = format!("cannot create the TUN device {name}: {cause}{advice}");
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// Works only while the device is in this process's network namespace.
    pub fn set_mtu(&self, mtu: usize) -> Result<()> {
        let mut request = self.request();
        request.ifr_ifru.ifru_mtu = mtu as libc::c_int;
        let set = UnixDatagram::unbound().and_then(|socket| {
            // SAFETY: this command takes an `ifreq`.
            check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFMTU as _, &mut request) })
        });
        set.map_err(failed(format_args!("set the MTU of {} to {mtu}", self.name)))
    }

    /// The length of the next packet, if there is one.
    pub fn read(&self, packet: &mut [u8]) -> Result<Option<usize>> {
        match (&self.file).read(packet) {
            Ok(len) => Ok(Some(len)),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(cause) => {
                Err(failed(format_args!("read from {}; was it deleted?", self.name))(cause))
            }
        }
    }

    /// Returns whether the kernel took it, which it does not while the device is down.
    pub fn write(&self, packet: &[u8]) -> bool {
        (&self.file).write(packet).is_ok()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn request(&self) -> libc::ifreq {
        // SAFETY: `ifreq` is plain data, for which zeros are valid.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        for (place, byte) in
            request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1).zip(self.name.bytes())
        {
            *place = byte as libc::c_char;
        }
        request
    }
}

/// Sleeps until one of `fds` is readable.
pub fn wait(fds: &[BorrowedFd<'_>], timeout: Duration) {
    let mut entries = Vec::from_iter(fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
    // A failure is an early return, which is fine.
    let _ = poll(&mut entries, timeout.try_into().ok().as_ref());
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
