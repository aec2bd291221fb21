//! The kinds of node, and the states of a port.

use std::fmt;

/// What a node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NodeKind {
    /// A channel adapter.
    Ca,
    /// A switch.
    Switch,
    /// A router to another subnet.
    Router,
}

impl fmt::Display for NodeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ca => "ca",
            Self::Switch => "switch",
            Self::Router => "router",
        })
    }
}

/// The logical state of a port. Only an active one carries data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// The link is up, and no subnet manager has configured it.
    Initialize,
    /// The subnet manager has configured it, and has yet to activate it.
    Armed,
    /// It carries data.
    Active,
}

impl PortState {
    pub(super) fn from_code(code: u64) -> Option<Self> {
        Some(match code {
            1 => Self::Down,
            2 => Self::Initialize,
            3 => Self::Armed,
            4 => Self::Active,
            _ => return None,
        })
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "Down",
            Self::Initialize => "Initialize",
            Self::Armed => "Armed",
            Self::Active => "Active",
        })
    }
}

/// The state of a port's physical layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PhysicalState {
    /// It waits for the other end to start.
    Sleep,
    /// It looks for another end: there is no cable, or a broken one.
    Polling,
    /// It was switched off.
    Disabled,
    /// Both ends are agreeing on a width and a speed.
    Training,
    /// The link is up.
    LinkUp,
    /// The link is training again after errors.
    LinkErrorRecovery,
    /// It sends test patterns.
    PhyTest,
}

impl PhysicalState {
    pub(super) fn from_code(code: u64) -> Option<Self> {
        Some(match code {
            1 => Self::Sleep,
            2 => Self::Polling,
            3 => Self::Disabled,
            4 => Self::Training,
            5 => Self::LinkUp,
            6 => Self::LinkErrorRecovery,
            7 => Self::PhyTest,
            _ => return None,
        })
    }
}

impl fmt::Display for PhysicalState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sleep => "Sleep",
            Self::Polling => "Polling",
            Self::Disabled => "Disabled",
            Self::Training => "Training",
            Self::LinkUp => "LinkUp",
            Self::LinkErrorRecovery => "LinkErrorRecovery",
            Self::PhyTest => "PhyTest",
        })
    }
}
