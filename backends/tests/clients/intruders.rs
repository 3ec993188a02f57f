//! Callers that lack the secret, or that break the protocol.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

fn socket_to(address: &str) -> TcpStream {
    let socket =
        TcpStream::connect(&address[address.find('@').unwrap() + 1..address.rfind(':').unwrap()])
            .unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket
}

/// A socket that has been welcomed.
fn admitted(address: &str) -> TcpStream {
    let secret = u128::from_str_radix(address.rsplit_once(':').unwrap().1, 16).unwrap();
    let mut socket = socket_to(address);
    socket.write_all(&[&b"fabric\0\x03"[..], &secret.to_le_bytes()].concat()).unwrap();
    socket.read_exact(&mut [0; 20]).unwrap();
    socket
}

fn frame(kind: u8, len: u32) -> Vec<u8> {
    [&len.to_le_bytes()[..], &[0, 0, 0, kind], &NEVER.to_le_bytes()].concat()
}

/// All that the server says before it hangs up.
fn last_words(mut socket: TcpStream) -> String {
    let mut words = Vec::new();
    let ended = socket.read_to_end(&mut words);
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    String::from_utf8_lossy(&words).into()
}

#[test]
fn a_wrong_secret_is_refused_and_told_nothing_of_the_server() {
    on_every_way(|address| {
        let mut wrong = address.to_owned();
        let last = wrong.pop();
        wrong.push(if last == Some('0') { '1' } else { '0' });
        let refusal = Connection::open(&wrong).unwrap_err().to_string();
        assert!(refusal.contains("another secret"), "{refusal}");
    });
    with_server(&Way::Tcp.listening(), answer, |address| {
        let mut socket = socket_to(address);
        socket.write_all(&[&b"fabric\0\x03"[..], &[0; 16]].concat()).unwrap();
        let mut welcome = Vec::new();
        socket.read_to_end(&mut welcome).unwrap();
        assert_eq!(welcome[4..], [0; 16]);
    });
}

#[test]
fn callers_that_say_nothing_keep_no_client_out() {
    let mut listening = Way::Tcp.listening();
    listening.max_clients = 1;
    with_server(&listening, answer, |address| {
        let silent: Vec<_> = (0..300).map(|_| socket_to(address)).collect();
        Connection::open(address).unwrap().call("in").unwrap();
        drop(silent);
    });
}

#[test]
fn a_malformed_or_oversize_frame_closes_that_one_connection() {
    with_server(&Way::Tcp.listening(), answer, |address| {
        let mut honest = Connection::open(address).unwrap();
        let offences = [
            (frame(99, 0), "no known kind"),
            (frame(1, u32::MAX), "`Listening::message_bytes`"),
            (frame(5, 0), "only a server may"),
            (frame(1, 0).repeat(129), "more than 128 requests"),
        ];
        for (count, (bytes, cause)) in (1..).zip(offences) {
            let mut socket = admitted(address);
            socket.write_all(&bytes).unwrap();
            let words = last_words(socket);
            assert!(words.contains(cause), "{words}");
            await_departures(&mut honest, count);
        }
    });
}

#[test]
#[cfg_attr(
    not(any(feature = "ofi", feature = "ucx")),
    ignore = "skipped without --features ofi or ucx"
)]
fn a_client_that_stalls_or_babbles_on_its_way_to_a_library_harms_no_other() {
    let mut listening = Way::all().nth(2).unwrap().listening();
    listening.network = Way::Tcp.listening().network;
    with_server(&listening, answer, |address| {
        let _stalled = admitted(address);
        let mut babbler = admitted(address);
        babbler.write_all(&[0xff; 4]).unwrap();
        last_words(babbler);
        Connection::open(address).unwrap().call("in").unwrap();
    });
}
