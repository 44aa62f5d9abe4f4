//! The broker that tests share, and clusters for those that kill theirs.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use super::output_of;

/// So that a killed broker loses its partitions in seconds.
const QUICK_FAILOVER: [&str; 3] =
    ["broker.session.timeout.ms=4000", "broker.heartbeat.interval.ms=500", "group.min.session.timeout.ms=1000"];
const PORTS_PER_CLUSTER: u16 = 10;

/// Where `tests/kafka/run` keeps certificates, classes and the brokers' files.
pub fn directory() -> PathBuf {
    variable("KAFKA_TEST_DIR").into()
}

/// A listener of the shared broker: 0 is plain, 2 TLS, 3 mutual TLS, 4 SASL and 5 SASL over TLS. Nothing listens on 9.
/// An instance that must keep its address through a restart has 7. Schema registries take 6 and 8.
pub fn address(listener: u16) -> String {
    format!("127.0.0.1:{}", port(listener))
}

fn port(offset: u16) -> u16 {
    variable("KAFKA_TEST_PORT").parse::<u16>().unwrap() + offset
}

fn variable(name: &str) -> String {
    std::env::var(name).expect("these tests need a broker: start them with tests/kafka/run")
}

pub(super) fn script() -> Command {
    Command::new(variable("KAFKA_TEST_SCRIPT"))
}

/// A cluster of a test's own, which is killed when it is dropped. Nodes count from 1.
pub struct Brokers {
    offset: u16,
    nodes: u16,
    settings: Vec<String>,
}

impl Brokers {
    /// Starts up to five nodes, with more of the broker's settings as `key=value`.
    pub fn start(nodes: u16, settings: &[&str]) -> Self {
        static STARTED: AtomicU16 = AtomicU16::new(1);
        let offset = STARTED.fetch_add(1, Ordering::Relaxed) * PORTS_PER_CLUSTER;
        let settings = QUICK_FAILOVER.iter().chain(settings).map(|setting| setting.to_string()).collect();
        let brokers = Self { offset, nodes, settings };
        brokers.restart();
        brokers
    }

    /// Each node's `host:port`, in order.
    pub fn addresses(&self) -> Vec<String> {
        (0..self.nodes).map(|node| address(self.offset + 2 * node)).collect()
    }

    /// The folder that holds a node's partitions.
    pub fn data(&self, node: u16) -> PathBuf {
        self.directory().join(format!("data-{node}"))
    }

    /// Sends SIGKILL, and waits until the node is gone.
    pub fn kill(&self, node: u16) {
        output_of(script().arg("stop").arg(self.directory()).arg(node.to_string()));
    }

    /// Starts every node that is not running, and waits until it listens.
    pub fn restart(&self) {
        let size = [port(self.offset), self.nodes].map(|number| number.to_string());
        output_of(script().arg("start").arg(self.directory()).args(size).args(&self.settings));
    }

    fn directory(&self) -> PathBuf {
        directory().join(format!("cluster-{}-{}", std::process::id(), self.offset))
    }
}

impl Drop for Brokers {
    fn drop(&mut self) {
        // If this fails, `tests/kafka/run` stops them at its end.
        let _ = script().arg("stop").arg(self.directory()).status();
    }
}
