//! Link widths and speeds.

use std::fmt;

/// The speed of one lane, slowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
    Xdr,
}

/// Each speed by its name, and in Gb/s as OpenSM and as `iblinkinfo` write it.
const SPEEDS: [(Speed, [&str; 3]); 9] = [
    (Speed::Sdr, ["SDR", "2.5", "2.5"]),
    (Speed::Ddr, ["DDR", "5", "5.0"]),
    (Speed::Qdr, ["QDR", "10", "10.0"]),
    (Speed::Fdr10, ["FDR10", "FDR10", "FDR10"]),
    (Speed::Fdr, ["FDR", "14", "14.0625"]),
    (Speed::Edr, ["EDR", "25", "25.78125"]),
    (Speed::Hdr, ["HDR", "50", "53.125"]),
    (Speed::Ndr, ["NDR", "100", "106.25"]),
    (Speed::Xdr, ["XDR", "200", "212.5"]),
];

/// The lanes that each bit of a PortInfo width mask stands for.
const LANES: [u8; 5] = [1, 4, 8, 12, 2];

impl Speed {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let is_it = |name: &&str| name.eq_ignore_ascii_case(text);
        SPEEDS.iter().find(|(_, names)| names.iter().any(is_it)).map(|row| row.0)
    }
}

/// The width and speed of a link. It displays as `4xEDR`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub(super) lanes: u8,
    pub(super) speed: Option<Speed>,
}

impl Rate {
    /// The width: 1, 2, 4, 8 or 12.
    pub fn lanes(self) -> u8 {
        self.lanes
    }

    /// The name of a lane's speed, such as `EDR`. Old files do not give it.
    pub fn speed(self) -> Option<&'static str> {
        self.speed.map(|speed| SPEEDS[speed as usize].1[0])
    }

    /// From a width such as `4x`.
    pub(super) fn from_width(width: &str, speed: Option<Speed>) -> Option<Self> {
        let lanes = width.strip_suffix(['x', 'X'])?.parse().ok()?;
        LANES.contains(&lanes).then_some(Self { lanes, speed })
    }

    /// Whether the two ends of one link cannot have said these. An end whose vendor's attribute was
    /// not read calls FDR10 QDR.
    pub(super) fn contradicts(self, other: Self) -> bool {
        let plain = |speed| if speed == Speed::Fdr10 { Speed::Qdr } else { speed };
        let speeds = self.speed.zip(other.speed);
        self.lanes != other.lanes || speeds.is_some_and(|(a, b)| plain(a) != plain(b))
    }

    /// Whether it is narrower than `other`, or has slower lanes.
    pub(super) fn is_below(self, other: Self) -> bool {
        self.lanes < other.lanes || (self.speed.is_some() && self.speed < other.speed)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.lanes, self.speed().unwrap_or_default())
    }
}

/// A set of widths and a set of speeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Modes {
    widths: u8,
    /// One bit for each [`Speed`].
    speeds: u16,
}

impl Modes {
    /// From PortInfo's masks.
    pub(super) fn new(widths: u8, speeds: u8, extended_speeds: u8, xdr: bool) -> Self {
        let speeds = u16::from(speeds & 0x7)
            | u16::from(extended_speeds & 0xf) << Speed::Fdr as u8
            | u16::from(xdr) << Speed::Xdr as u8;
        Self { widths, speeds }
    }

    pub(super) fn add(&mut self, speed: Speed) {
        self.speeds |= 1 << speed as u8;
    }

    pub(super) fn shared_with(self, other: Self) -> Self {
        Self { widths: self.widths & other.widths, speeds: self.speeds & other.speeds }
    }

    /// The widest width at the fastest speed.
    pub(super) fn best(self) -> Option<Rate> {
        self.best_within(Rate { lanes: u8::MAX, speed: Some(Speed::Xdr) })
    }

    /// As [`Modes::best`], but neither wider nor faster than `limit`.
    pub(super) fn best_within(self, limit: Rate) -> Option<Rate> {
        let offered = (0..).zip(LANES).filter(|(bit, _)| self.widths >> bit & 1 == 1);
        let lanes = offered.map(|(_, lanes)| lanes).filter(|&lanes| lanes <= limit.lanes).max()?;
        let offered = SPEEDS.iter().map(|row| row.0).filter(|&s| self.speeds >> s as u8 & 1 == 1);
        Some(Rate { lanes, speed: offered.filter(|&speed| Some(speed) <= limit.speed).max() })
    }
}
