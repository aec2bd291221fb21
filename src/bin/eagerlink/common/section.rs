//! The params section that a search for torn writes calls for.

use eagerlink::{
    Result,
    params::{Params, Settings},
    verbs::Device,
};

use super::End;

/// The `in_order_placement` of a device. A shipped `never` stands, whatever its params say.
pub fn placement(device: &Device) -> Result<String> {
    let of = |it: &Settings| it.get("in_order_placement").expect("it is a key").text().to_owned();
    let shipped = Params::builder().ignore_environment().load()?;
    let shipped = of(&shipped.settings(device.vendor_id(), device.vendor_part_id()));
    Ok(if shipped == "never" { shipped } else { of(device.settings()) })
}

/// It can shut the eager gate, but neither vouches for a device nor loosens a `never`. Only the
/// device's own host knows its [`placement`].
pub fn section(command: &str, placement: &str, end: &End, torn: u64, of: u64) -> String {
    let (vendor, part) = (end.vendor_id, end.vendor_part_id);
    let verdict = if torn == 0 { ", which proves nothing" } else { "" };
    let evidence =
        format!("# Evidence: `eagerlink {command}` found {torn} torn messages in {of}{verdict}.\n");
    if (vendor, part) == (0, 0) {
        // These ids would make a default section, which applies to every device.
        return evidence + "# The device reports no ids, so no section can name it.\n";
    }
    let keys = match (torn, placement) {
        (1.., _) | (_, "never") => "use_eager_rdma = 0\nin_order_placement = never\n",
        (_, "query") => "in_order_placement = query\n",
        // Whoever vouched for the device knows more than this run does.
        _ => "",
    };
    format!(
        "{evidence}[vendor {vendor:#x} part {part}]\n\
         vendor_id = {vendor:#x}\n\
         vendor_part_id = {part}\n\
         {keys}"
    )
}
