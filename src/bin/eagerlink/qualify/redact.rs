//! Takes addresses, keys and host names out of the text of errors, so that a report can be shared.

use std::net::Ipv4Addr;

/// A failed comparison may print whole buffers.
const LONGEST: usize = 500;

/// The number that follows one of these says where something is, or gives access to it.
const LABELS: [&str; 11] =
    ["address", "guid", "key", "lid", "lkey", "number", "p_key", "pair", "process", "psn", "rkey"];

pub fn redact(text: &str) -> String {
    let is_in_word = |c: char| c.is_alphanumeric() || "_-.:%".contains(c);
    let (mut clean, mut before) = (String::new(), [""; 3]);
    for piece in text.split_inclusive(|c| !is_in_word(c)) {
        if clean.len() > LONGEST {
            return clean + "...";
        }
        let word = piece.trim_end_matches(|c| !is_in_word(c));
        let word = if word.ends_with("::") { word } else { word.trim_end_matches(['.', ':']) };
        let shown = if is_private(before, word) { "*" } else { word };
        clean.extend([shown, &piece[word.len()..]]);
        if !word.is_empty() {
            before = [before[1], before[2], word];
        }
    }
    clean
}

fn is_private(before: [&str; 3], word: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
    let without_zone = word.split('%').next().unwrap_or(word);
    let is_gid = without_zone.matches(':').count() >= 2
        && without_zone.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c));
    // Unlike the port of an adapter or a line of a file.
    let has_tcp_port = word.rsplit_once(':').is_some_and(|(_, it)| is_number(it) && it.len() > 3);
    let is_labelled = LABELS.iter().any(|label| label.eq_ignore_ascii_case(before[2]));
    let is_host = matches!(before, ["process", id, "on"] if is_number(id));
    is_gid
        || has_tcp_port
        || is_host && !word.is_empty()
        || word.starts_with("0x")
        || word.split(':').any(|part| part.parse::<Ipv4Addr>().is_ok())
        || is_number(word) && (is_labelled || word.len() > 8)
}

#[cfg(test)]
mod tests {
    use super::redact;

    #[test]
    fn addresses_keys_and_hosts_go_and_the_rest_stays() {
        for (text, clean) in [
            ("queue pair 0x1a at LID 7, GID fe80::2.", "queue pair * at LID *, GID *."),
            ("GID ::ffff:10.0.0.1 at index 3: gone", "GID * at index 3: gone"),
            ("at 10.0.0.1:80, [fe80::1%ib0]:18515 or node1:18515", "at *, [*]* or *"),
            ("rank 1, process 42 on node7.lab failed", "rank 1, process * on * failed"),
            ("{ at: 140737488355328, len: 8, rkey: 257 }", "{ at: *, len: 8, rkey: * }"),
            ("Lid(3), Gid(fec0::)", "Lid(*), Gid(*)"),
        ] {
            assert_eq!(redact(text), clean);
        }
        let harmless = "errors::a_case on mlx5_0:2 (site.ini:14): 5000 bytes, retry_cnt 7, 1.25 µs";
        assert_eq!(redact(harmless), harmless);
        assert!(redact(&"1, ".repeat(1000)).len() < 600);
    }
}
