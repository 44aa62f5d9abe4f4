//! Records that are posted to a source over HTTP.

use std::io::{Read, Write};
use std::net::TcpStream;

use kafka_protocol::messages::ApiKey;

use crate::counting::Counting;
use crate::process::{Process, until};
use crate::support::{Fate, Proxy, address};

/// An application that has caught up, and its instance, which reaches the broker through the proxy.
fn behind_proxy(prefix: &str) -> (Counting, Proxy, Process) {
    let mut counting = Counting::new(&format!("{prefix}{}", fastrand::u16(..)), &format!("--brokers {}", address(0)));
    let proxy = Proxy::before(&[address(0)]);
    counting.give("files", &counting.text("first"));
    let place = format!("--brokers {}", proxy.address());
    let process = counting.start_at("files", &place, "--data-dir a --session-timeout 6s");
    counting.assert_exact();
    (counting, proxy, process)
}

/// Sends the record numbered `n`, and gives the connection on which the answer will come.
fn post(process: &Process, topology: &str, n: u64) -> TcpStream {
    let (host, body) = (process.url().replace("http://", ""), format!("{{\"n\": {n}}}"));
    let mut stream = TcpStream::connect(&host).unwrap();
    let route = format!("POST /v1/topologies/{topology}/sources/in");
    write!(stream, "{route} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    stream
}

#[test]
fn many_requests_share_a_few_transactional_ids() {
    let (mut counting, proxy, process) = behind_proxy("posts");
    proxy.take_seen();
    for _ in 0..5 {
        let requests = Vec::from_iter((0..8).map(|n| post(&process, &counting.name, counting.fed + n)));
        counting.fed += 8;
        for mut request in requests {
            let mut reply = String::new();
            request.read_to_string(&mut reply).unwrap();
            assert!(reply.contains(r#""records":1"#), "{reply}");
        }
    }
    // One that is told to wait for the last transaction asks again, so this is more than the ids.
    let opened = proxy.take_seen().iter().filter(|(api, _)| *api == ApiKey::InitProducerId).count();
    assert!(opened < 20, "{opened} writers were opened for 40 requests");
    counting.assert_exact();
}

#[test]
fn a_request_that_dies_with_its_instance_is_ended_by_the_next_instance() {
    // The same process again, and another, which leads and finds the first one gone.
    for data_dir in ["a", "b"] {
        let (mut counting, proxy, process) = behind_proxy("died");
        proxy.rule(|api| if api == ApiKey::EndTxn { Fate::Delay } else { Fate::Pass });
        proxy.take_seen();
        let _request = post(&process, &counting.name, 1_000_000);
        until("its commit", || proxy.take_seen().iter().any(|(api, _)| *api == ApiKey::EndTxn));
        drop(process);

        let _next = counting.start("files", &format!("--data-dir {data_dir}"));
        counting.assert_exact();
    }
}
