//! Reading what MPI jobs print.

/// NetPIPE's integrity check, up to messages of `largest` bytes.
pub fn netpipe(largest: usize) -> Vec<String> {
    format!("NPopenmpi -i -n 3 -u {}", largest + 1).split(' ').map(String::from).collect()
}

#[track_caller]
pub fn assert_netpipe_passed(output: &str, largest: usize) {
    let sizes: Vec<_> = output.lines().filter(|line| line.contains(" times --> ")).collect();
    let last = sizes.last().unwrap_or_else(|| panic!("NetPIPE sent nothing:\n{output}"));
    assert!(last.contains(&format!(" {} bytes", largest + 1)), "{output}");
    assert_eq!(output.matches("Integrity check passed").count(), sizes.len(), "{output}");
}

/// How many messages each of `ranks` says that it sent by `path`. It must have said nothing else.
#[track_caller]
pub fn sent_by(output: &str, ranks: usize, path: &str) -> Vec<u64> {
    assert_eq!(output.matches("eagerlink: ").count(), ranks, "{output}");
    let count = |rank| {
        let (_, line) = output.split_once(&format!("eagerlink: rank {rank}: on "))?;
        line.split_once(&format!(" {path}="))?.1.split([' ', ',']).next()?.parse().ok()
    };
    (0..ranks).map(|rank| count(rank).unwrap_or_else(|| panic!("{output}"))).collect()
}
