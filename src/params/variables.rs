//! The `EAGERLINK_` variables.

use std::env;

use super::{
    keys::{KEYS, Key},
    slips::{Slip, nearest},
};

const PREFIX: &str = "EAGERLINK_";
/// Those that are no params key.
const OTHERS: [&str; 7] =
    ["device", "params", "stats", "m_key", "libibverbs", "librdmacm", "libibumad"];

pub(super) enum Variable {
    Key { key: &'static Key, value: String },
    Unknown { warning: String, shuts_gate: bool },
}

/// The variables that are set and concern the params, each with its name.
pub(super) fn read() -> impl Iterator<Item = (String, Variable)> {
    env::vars_os().filter(|(_, value)| !value.is_empty()).filter_map(|(name, value)| {
        let name = name.into_string().ok()?;
        let variable = classify(&name, &value.to_string_lossy())?;
        Some((name, variable))
    })
}

fn classify(name: &str, value: &str) -> Option<Variable> {
    let (prefix, suffix) = name.split_at_checked(PREFIX.len())?;
    let is_named = |word: &str| name == spell(word);
    if !prefix.eq_ignore_ascii_case(PREFIX) || OTHERS.into_iter().any(is_named) {
        return None;
    }
    if let Some(key) = KEYS.iter().find(|key| is_named(key.name)) {
        return Some(Variable::Key { key, value: value.into() });
    }
    let slip = Slip::new(suffix, value);
    let meant = slip.meant.filter(|meant| Key::find(meant).is_some());
    let meant = meant.or_else(|| nearest(&suffix.to_ascii_lowercase(), OTHERS.into_iter()));
    let guess = meant.map(|meant| format!(" (did you mean {}?)", spell(meant)));
    let (name, guess) = (name.escape_debug(), guess.unwrap_or_default());
    let warning = format!("unknown variable {name}{guess} {}", slip.effect("every device"));
    Some(Variable::Unknown { warning, shuts_gate: slip.shuts_gate })
}

fn spell(word: &str) -> String {
    PREFIX.to_owned() + &word.to_ascii_uppercase()
}

/// A warning for each `EAGERLINK_` variable that nothing reads.
/// [`Params::warnings`](super::Params::warnings) has these too.
pub fn unknown_variables() -> Vec<String> {
    let warning = |(_, variable)| match variable {
        Variable::Unknown { warning, .. } => Some(warning),
        Variable::Key { .. } => None,
    };
    read().filter_map(warning).collect()
}
