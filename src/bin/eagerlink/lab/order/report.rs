//! What a run found, and the params section that follows from it.

use serde_json::{Value, json};

use super::Plan;
use crate::{common::Table, lab::record::setup_text};

pub struct Findings {
    pub setup: Value,
    pub plan: Plan,
    /// For each case of the plan.
    pub torn: Vec<u64>,
}

impl Findings {
    pub fn torn(&self) -> u64 {
        self.torn.iter().sum()
    }

    fn conclusion(&self) -> String {
        let messages = self.plan.messages();
        match self.torn() {
            0 => format!(
                "None of {messages} messages was torn. That proves nothing: another size, load, \
                 host or firmware may tear one. Only the device's maker can promise the order."
            ),
            torn => format!(
                "{torn} of {messages} messages were torn: their last byte arrived before the \
                 rest. Polling the last byte is not safe on the receiving device."
            ),
        }
    }

    /// It can shut the eager gate, but never opens it.
    fn params(&self) -> String {
        let id = |key| self.setup["receiver"][key].as_u64().unwrap_or(0);
        let (vendor, part) = (id("vendor_id"), id("vendor_part_id"));
        let (torn, messages) = (self.torn(), self.plan.messages());
        let (verdict, keys) = match torn {
            0 => (", which proves nothing", "in_order_placement = query"),
            _ => ("", "use_eager_rdma = 0\nin_order_placement = never"),
        };
        format!(
            "# Evidence: `eagerlink lab order` found {torn} torn messages in {messages}{verdict}.\n\
             [vendor {vendor:#x} part {part}]\n\
             vendor_id = {vendor:#x}\n\
             vendor_part_id = {part}\n\
             {keys}\n"
        )
    }

    pub fn json(&self) -> Value {
        let results = self.plan.cases().zip(&self.torn).map(|(case, torn)| {
            json!({ "size": case.size, "offset": case.offset, "messages": self.plan.iters, "torn": torn })
        });
        json!({
            "device": self.setup["receiver"]["device"],
            "simulated": !self.setup["seed"].is_null(),
            "setup": self.setup,
            "messages": self.plan.messages(),
            "torn": self.torn(),
            "results": results.collect::<Vec<_>>(),
            "conclusion": self.conclusion(),
            "params": self.params(),
        })
    }

    pub fn text(&self) -> String {
        let Plan { sizes, offsets, iters } = &self.plan;
        let headings = offsets.iter().map(|offset| format!("at {offset}"));
        let mut table = Table::new(std::iter::once("size".into()).chain(headings));
        for (size, torn) in sizes.iter().zip(self.torn.chunks(offsets.len())) {
            table.row(std::iter::once(size).chain(torn));
        }
        let (setup, conclusion, params) =
            (setup_text(&self.setup), self.conclusion(), self.params());
        format!(
            "{setup}\nTorn messages of {iters}, by size and offset:\n\n{table}\n{conclusion}\n\n{params}"
        )
    }
}
