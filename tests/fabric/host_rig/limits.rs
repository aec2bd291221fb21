//! Input without end, in 512 MiB of address space.

use crate::common::Folder;

#[test]
#[ignore = "reads millions of lines: run scripts/test"]
fn each_reader_refuses_input_without_end_and_names_its_limit() {
    let files = Folder::with_tables("");
    let (topology, other) =
        ("discover --topology", |flag| format!("discover --topology net {flag}"));
    let table = "Unicast lids [0xbffe-0xbfff] of switch Lid 2 guid 0x2c90300200000 (s):";
    for (input, flags, limit) in [
        ("seq -f \"CA 0 1 0x%.0f0 4x SDR 'node'\" 1e9", topology, "65536 nodes"),
        ("seq -f 'Switch 254 \"%.0f\"' 1e9", topology, "1048576 ports"),
        ("seq -f 'Ca 1 \"%08000.0f\"' 1e9", topology, "64 MiB of names"),
        ("echo 'Switch 8 \"s\"'; yes '[1] \"h\"[1]'", topology, "1048576 ports"),
        ("yes 'ibwarn: [1] mad_rpc: _do_madrpc failed'", topology, "without data"),
        ("yes ''", topology, "without data"),
        ("yes VL15Dropped=1", &other("--thresholds"), "10000 lines"),
        ("yes '0x1 a'", &other("--node-name-map"), "1048576 lines"),
        (
            "printf 'eagerlink-counter-baseline 1\\ntaken 1\\ncolumns guid port\\n'; seq -f '%.0f 1' 1e9",
            &other("--baseline"),
            "1048580 lines",
        ),
        (
            &format!("yes '{table}\n0xbffe 001\niberror: failed'"),
            "routes --topology net --tables",
            "268435456 entries",
        ),
    ] {
        let ran = files
            .in_shell(&format!("({input}) | (ulimit -v 524288; \"$0\" fabric {flags} /dev/stdin)"));
        assert!(ran.code == Some(2) && ran.stderr.contains(limit), "{input}: {ran:?}");
    }
}
