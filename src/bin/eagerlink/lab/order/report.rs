//! What a run found, and the params section that follows from it.

use eagerlink::Result;
use serde_json::json;

use super::plan::Plan;
use crate::{
    common::{Outcome, Output, Table, section::section},
    lab::record::Setup,
};

pub struct Findings {
    pub setup: Setup,
    /// The receiver's `in_order_placement`.
    pub placement: String,
    pub plan: Plan,
    /// For each case of the plan.
    pub torn: Vec<u64>,
}

impl Findings {
    fn torn(&self) -> u64 {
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

    pub fn publish(&self, out: &Output) -> Result<Outcome> {
        let (Self { setup, plan, .. }, torn, conclusion) = (self, self.torn(), self.conclusion());
        let params = section("lab order", &self.placement, &setup.receiver, torn, plan.messages());
        let results = plan.cases().zip(&self.torn).map(|(case, torn)| {
            json!({ "size": case.size, "offset": case.offset, "messages": plan.iters, "torn": torn })
        });
        let json = json!({
            "device": setup.receiver.device,
            "simulated": setup.seed.is_some(),
            "setup": setup,
            "messages": plan.messages(),
            "torn": torn,
            "results": results.collect::<Vec<_>>(),
            "conclusion": conclusion,
            "params": params,
        });
        let (setup, iters, table) = (setup.text(), plan.iters, self.table());
        let text = format_args!(
            "{setup}\nTorn messages of {iters}, by size and offset:\n\n{table}\n{conclusion}\n\n{params}"
        );
        out.report(&json, text)?;
        Ok(if torn == 0 { Outcome::Fine } else { Outcome::Problem })
    }

    fn table(&self) -> Table {
        let Plan { sizes, offsets, .. } = &self.plan;
        let headings = offsets.iter().map(|offset| format!("at {offset}"));
        let mut table = Table::new(std::iter::once("size".into()).chain(headings));
        for (size, torn) in sizes.iter().zip(self.torn.chunks(offsets.len())) {
            table.row(std::iter::once(size).chain(torn));
        }
        table
    }
}
