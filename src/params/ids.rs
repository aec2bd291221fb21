//! The id lists of a section. A section covers their product, which is never spelled out.

use std::collections::BTreeMap;

use crate::{
    Result,
    units::{Quoted, not_allowed, parse_id},
};

const MELLANOX_OUI: u32 = 0x2c9;
const MELLANOX_PCI: u32 = 0x15b3;
const QLOGIC_OUI: u32 = 0x1175;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Id {
    Exact(u32),
    Any,
}

/// Sorted, distinct ids.
#[derive(Clone, Debug, Default)]
pub(super) struct IdList(Vec<Id>);

impl IdList {
    /// Parses the value of `key`, and returns any warnings with it.
    pub fn parse(key: &str, text: &str, allow_any: bool) -> Result<(Self, Vec<String>)> {
        let refuse = |item: &str| {
            let list = "a comma-separated list of ids up to 0xffffffff, in decimal, in hex after \
                        0x or in octal after 0";
            let any = if allow_any { ", or any" } else { "" };
            not_allowed(item, key, &format!("{list}{any}"))
        };
        let (mut ids, mut octal, mut gap) = (Vec::new(), None, None);
        for item in text.split(',').map(str::trim) {
            match item.as_bytes() {
                [] => {
                    gap.get_or_insert_with(|| {
                        format!(
                            "{key} has an empty item, which is skipped (Open MPI reads it as 0)"
                        )
                    });
                }
                [b'0', b'0'..=b'9', ..] => {
                    let id = u32::from_str_radix(item, 8).map_err(|_| refuse(item))?;
                    octal.get_or_insert_with(|| {
                        let item = Quoted(item);
                        format!("{key} {item} starts with 0, so it is octal, as in Open MPI: {id} in decimal")
                    });
                    ids.push(Id::Exact(id));
                }
                word if allow_any && (word == b"*" || word.eq_ignore_ascii_case(b"any")) => {
                    ids.push(Id::Any)
                }
                _ => ids.push(Id::Exact(parse_id(item).map_err(|_| refuse(item))?)),
            }
        }
        if ids.is_empty() {
            return Err(refuse(text));
        }
        ids.sort_unstable();
        ids.dedup();
        Ok((Self(ids), octal.into_iter().chain(gap).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, id: u32) -> bool {
        self.0.last() == Some(&Id::Any) || self.0.binary_search(&Id::Exact(id)).is_ok()
    }
}

/// The ids by which a section may name a device's vendor: the one that its driver reports, which
/// is often an IEEE OUI, and the PCI one that `lspci` shows.
pub(super) fn vendor_names(vendor_id: u32, part_id: u32) -> [u32; 2] {
    let other = match (vendor_id, part_id) {
        // Sun, Cisco, SilverStorm, Voltaire, Bull and HP sold Mellanox's chips under their own OUIs.
        (MELLANOX_OUI | 0x3ba | 0x5ad | 0x66a | 0x8f1 | 0x119f | 0x1708, _) => MELLANOX_PCI,
        // Omni-Path is Intel's, the first InfiniPaths are PathScale's, and the rest are QLogic's.
        (QLOGIC_OUI, 0x24f0 | 0x24f1) => 0x8086,
        (QLOGIC_OUI, 0xd | 0x10) => 0x1fc1,
        (QLOGIC_OUI, _) => 0x1077,
        (MELLANOX_PCI, _) => MELLANOX_OUI,
        (0x8086, 0x24f0 | 0x24f1) | (0x1fc1, 0xd | 0x10) | (0x1077, 0x7220 | 0x7322) => QLOGIC_OUI,
        _ => vendor_id,
    };
    [vendor_id, other]
}

/// A part id of a ConnectX that looks copied from `lspci`, which prints hex without `0x`.
pub(super) fn hex_without_prefix(vendors: &IdList, parts: &IdList) -> Option<u32> {
    let is_mellanox = vendors.contains(MELLANOX_PCI) || vendors.contains(MELLANOX_OUI);
    let as_hex = |id: u32| 0x1000 + id % 100 / 10 * 16 + id % 10;
    (1003..=1029).find(|&id| is_mellanox && parts.contains(id) && !parts.contains(as_hex(id)))
}

/// The most steps that [`count_pairs`] takes: well under a second's worth.
const COUNTING_BUDGET: usize = 100_000_000;

/// Counts the distinct pairs in a union of `(vendors, parts)` products.
///
/// In general that is as hard as a Boolean matrix product. Ids that appear in the same sections
/// are therefore counted together, and vendors that share their largest sections share that work.
/// Only many long lists that overlap irregularly exceed the budget, and give `None`.
pub(super) fn count_pairs(mut sections: Vec<(&IdList, &IdList)>) -> Option<u64> {
    sections.sort_by_key(|(_, parts)| std::cmp::Reverse(parts.0.len()));
    let vendor_groups = group(sections.iter().map(|section| section.0));
    let part_groups = group(sections.iter().map(|section| section.1));
    let part_group_sizes: Vec<u64> = part_groups.values().copied().collect();
    let mut part_groups_in = vec![Vec::new(); sections.len()];
    for (group, its_sections) in part_groups.keys().enumerate() {
        for &section in its_sections {
            part_groups_in[section].push(group);
        }
    }

    // Each vendor group keeps the leading sections of the one before it, and swaps the rest.
    let mut previous: &[usize] = &[];
    let mut swaps = Vec::new();
    for (current, &vendors) in &vendor_groups {
        let shared = previous.iter().zip(current).take_while(|(a, b)| a == b).count();
        swaps.push((&previous[shared..], &current[shared..], vendors));
        previous = current;
    }
    let added = swaps.iter().flat_map(|(_, added, _)| *added);
    let steps =
        added.fold(0, |steps: usize, &section| steps.saturating_add(part_groups_in[section].len()));
    if steps > COUNTING_BUDGET {
        return None;
    }

    let mut times_covered = vec![0u32; part_groups.len()];
    let (mut parts, mut pairs) = (0, 0);
    for (removed, added, vendors) in swaps {
        for &group in removed.iter().flat_map(|&section| &part_groups_in[section]) {
            times_covered[group] -= 1;
            if times_covered[group] == 0 {
                parts -= part_group_sizes[group];
            }
        }
        for &group in added.iter().flat_map(|&section| &part_groups_in[section]) {
            if times_covered[group] == 0 {
                parts += part_group_sizes[group];
            }
            times_covered[group] += 1;
        }
        pairs += vendors * parts;
    }
    Some(pairs)
}

/// For each set of lists, how many ids are in just those lists.
fn group<'a>(lists: impl Iterator<Item = &'a IdList>) -> BTreeMap<Vec<usize>, u64> {
    let mut mentions: Vec<_> = lists
        .enumerate()
        .flat_map(|(index, list)| list.0.iter().map(move |&id| (id, index)))
        .collect();
    mentions.sort_unstable();
    let mut groups = BTreeMap::new();
    for of_one_id in mentions.chunk_by(|a, b| a.0 == b.0) {
        let lists = of_one_id.iter().map(|mention| mention.1).collect();
        *groups.entry(lists).or_default() += 1;
    }
    groups
}
