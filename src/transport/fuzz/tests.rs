use crate::fuzz::run_scripts;

#[test]
fn a_peer_that_breaks_the_protocol_harms_nobody_else() {
    run_scripts(0..120, 1000, super::wire);
}

#[test]
fn forged_control_packets_harm_nobody_else() {
    run_scripts(0..60, 400, super::handshake);
}
