//! The peak memory of writing a fabric command's result, over that of working it out. It fails
//! above a ratio of 2, at which the output is no longer being streamed.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    process::{Command, Stdio},
};

const LEAVES: usize = 254;
const SPINES: usize = 32;
const HOSTS_PER_LEAF: usize = 32;
const HOSTS: usize = LEAVES * HOSTS_PER_LEAF;

fn main() -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    write_fat_tree(folder.path())?;
    for (work, output) in [("discover", "--json"), ("routes --tables tables", "--fdbs")] {
        let [without, with] = [work, &format!("{work} {output}")].map(|it| peak(folder.path(), it));
        let ratio = with as f64 / without as f64;
        println!(
            "{HOSTS} hosts: {work} takes {without} KiB, and {ratio:.2} times that with {output}"
        );
        assert!(ratio <= 2.0);
    }
    Ok(())
}

/// Hosts have the LIDs from 1, then come the leaves and the spines. A GUID is 16 times the LID.
fn write_fat_tree(folder: &Path) -> io::Result<()> {
    let create = |name| File::create(folder.join(name)).map(BufWriter::new);
    let (mut topology, mut tables) = (create("topology")?, create("tables")?);
    let (leaf, spine) = (|n| HOSTS + 1 + n, |n| HOSTS + LEAVES + 1 + n);
    let mut cable = |a: (&str, usize, usize), b| {
        let end =
            |(kind, lid, port): (&str, usize, usize)| format!("{kind} {lid} {port} {lid:#x}0");
        [(a, b), (b, a)].into_iter().try_for_each(|(near, far)| {
            writeln!(
                topology,
                "{} 4x HDR - {} ( 'n{}' - 'n{}' )",
                end(near),
                end(far),
                near.1,
                far.1
            )
        })
    };
    let place = |host| (host / HOSTS_PER_LEAF, host % HOSTS_PER_LEAF + 1);
    let uplink = |spine| HOSTS_PER_LEAF + 1 + spine;
    for host in 0..HOSTS {
        cable(("CA", host + 1, 1), ("SW", leaf(place(host).0), place(host).1))?;
    }
    for (l, s) in (0..LEAVES).flat_map(|l| (0..SPINES).map(move |s| (l, s))) {
        cable(("SW", leaf(l), uplink(s)), ("SW", spine(s), l + 1))?;
    }
    let mut table = |lid: usize, ports: &mut dyn Iterator<Item = usize>| {
        writeln!(tables, "dump_ucast_routes: Switch {lid:#x}0")?;
        (1..)
            .zip(ports)
            .try_for_each(|(to, port)| writeln!(tables, "0x{to:04X} : {port:03}  : 01   : yes"))
    };
    for l in 0..LEAVES {
        let to_hosts = (0..HOSTS)
            .map(place)
            .map(|(at, port)| if at == l { port } else { uplink(port % SPINES) });
        table(leaf(l), &mut to_hosts.chain([uplink(0); LEAVES]).chain((0..SPINES).map(uplink)))?;
    }
    for s in 0..SPINES {
        let to_hosts = (0..HOSTS).map(|host| place(host).0 + 1);
        table(spine(s), &mut to_hosts.chain(1..=LEAVES).chain([1; SPINES]))?;
    }
    topology.flush().and(tables.flush())
}

/// The peak resident KiB of a fabric command, which must succeed.
fn peak(folder: &Path, line: &str) -> i64 {
    let mut command = Command::new(env!("CARGO_BIN_EXE_eagerlink"));
    command.arg("fabric").args(line.split(' ')).args(["--topology", "topology"]);
    #[allow(clippy::zombie_processes)]
    let child = command.current_dir(folder).stdout(Stdio::null()).spawn().unwrap();
    let mut status = -1;
    // SAFETY: `rusage` is plain data, both pointers are to locals, and nothing else reaps the child.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        usage
    };
    assert_eq!(status, 0, "{line}");
    usage.ru_maxrss
}
