//! The params section that a search for torn writes calls for.

use eagerlink::{Result, params::Params};

use super::End;

/// The `in_order_placement` of a device. A shipped `never` stands, whatever `params` say.
pub fn placement(params: &Params, end: &End) -> Result<String> {
    let under = |params: &Params| {
        let setting = params.settings(end.vendor_id, end.vendor_part_id).get("in_order_placement");
        setting.expect("it is a key").text().to_owned()
    };
    let shipped = under(&Params::builder().ignore_environment().load()?);
    Ok(if shipped == "never" { shipped } else { under(params) })
}

/// It can shut the eager gate, but neither vouches for a device nor loosens a `never`.
pub fn section(command: &str, params: &Params, end: &End, torn: u64, of: u64) -> Result<String> {
    let (vendor, part) = (end.vendor_id, end.vendor_part_id);
    let verdict = if torn == 0 { ", which proves nothing" } else { "" };
    let evidence =
        format!("# Evidence: `eagerlink {command}` found {torn} torn messages in {of}{verdict}.\n");
    if (vendor, part) == (0, 0) {
        // These ids would make a default section, which applies to every device.
        return Ok(evidence + "# The device reports no ids, so no section can name it.\n");
    }
    let keys = match (torn, &*placement(params, end)?) {
        (1.., _) | (_, "never") => "use_eager_rdma = 0\nin_order_placement = never\n",
        (_, "query") => "in_order_placement = query\n",
        // Whoever vouched for the device knows more than this run does.
        _ => "",
    };
    Ok(format!(
        "{evidence}[vendor {vendor:#x} part {part}]\n\
         vendor_id = {vendor:#x}\n\
         vendor_part_id = {part}\n\
         {keys}"
    ))
}
