//! Kafka's error codes, sorted by the recovery that each needs.

use std::fmt::Display;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;

use crate::{LogError, Recovery, Result};

/// What the client does about a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    /// Something is in motion. Look up the leader or coordinator again, and repeat the same request.
    Reroute,
    /// The last transaction's markers are being written. Repeat the same request very soon.
    Wait,
    /// Repeating it would not help, so the caller decides.
    Report(Recovery),
}

pub fn reaction(code: i16) -> Option<Reaction> {
    Code::try_from_code(code).map(|code| sort(code).0)
}

/// Turns any code but NONE into an error about `subject`, with the broker's own words if it gave any.
pub fn check(code: i16, detail: Option<&StrBytes>, subject: impl Display) -> Result<()> {
    let Some(code) = Code::try_from_code(code) else { return Ok(()) };
    let (reaction, meaning) = sort(code);
    let recovery = match reaction {
        Reaction::Reroute | Reaction::Wait => Recovery::Retry,
        Reaction::Report(recovery) => recovery,
    };
    let detail = detail.filter(|detail| !detail.is_empty()).map(|detail| format!(": {detail}")).unwrap_or_default();
    Err(LogError::new(recovery, format!("{subject}: {meaning} ({code}{detail})")))
}

pub fn retry(message: impl Into<String>) -> LogError {
    LogError::new(Recovery::Retry, message)
}

pub fn refused(message: impl Into<String>) -> LogError {
    LogError::new(Recovery::Refused, message)
}

/// For a reply that lacks an answer which was asked for. Silence is never taken for success.
pub fn unanswered(subject: impl Display) -> LogError {
    retry(format!("{subject}: the broker's reply left it out"))
}

fn sort(code: Code) -> (Reaction, &'static str) {
    use Reaction::{Report, Reroute, Wait};
    use Recovery::{Fenced, OutOfRange, Refused, Rejoin, Replaced, Retry};
    match code {
        // Only the metadata can tell a deleted topic from one that this broker has not heard of yet.
        Code::UnknownTopicOrPartition | Code::UnknownTopicId | Code::InconsistentTopicId => {
            (Reroute, "the broker does not know the topic")
        }
        Code::NotLeaderOrFollower
        | Code::LeaderNotAvailable
        | Code::FencedLeaderEpoch
        | Code::UnknownLeaderEpoch
        | Code::ListenerNotFound => (Reroute, "its leader is changing"),
        Code::OffsetNotAvailable => (Reroute, "its new leader is still catching up"),
        Code::NotEnoughReplicas | Code::NotEnoughReplicasAfterAppend => (Reroute, "too few replicas are in sync"),
        Code::CoordinatorLoadInProgress | Code::CoordinatorNotAvailable | Code::NotCoordinator => {
            (Reroute, "its coordinator is changing")
        }
        Code::ThrottlingQuotaExceeded => (Reroute, "a quota is used up"),
        Code::RequestTimedOut
        | Code::NetworkException
        | Code::BrokerNotAvailable
        | Code::ReplicaNotAvailable
        | Code::KafkaStorageError
        | Code::NotController
        | Code::RebootstrapRequired => (Reroute, "the cluster cannot serve it just now"),
        Code::FetchSessionIdNotFound | Code::InvalidFetchSessionEpoch | Code::FetchSessionTopicIdError => {
            (Reroute, "the broker dropped the fetch session")
        }

        Code::ConcurrentTransactions => (Wait, "the last transaction is still ending"),

        // The batch cannot be sent again as it is, but a new transaction starts its sequence numbers afresh.
        Code::OutOfOrderSequenceNumber
        | Code::DuplicateSequenceNumber
        | Code::UnknownProducerId
        | Code::TransactionAbortable => (Report(Retry), "the broker lost track of the transaction"),
        Code::UnknownServerError => (Report(Retry), "the broker failed, and its log says why"),

        Code::IllegalGeneration | Code::RebalanceInProgress => (Report(Rejoin), "the group has rebalanced"),

        Code::UnknownMemberId | Code::GroupIdNotFound => (Report(Fenced), "this member is no longer in the group"),
        Code::FencedInstanceId => (Report(Replaced), "another member has joined with this one's instance id"),
        // Which of these a replaced writer hears depends on the request and the protocol.
        Code::ProducerFenced | Code::InvalidProducerEpoch | Code::InvalidTxnState => {
            (Report(Fenced), "this writer was replaced, or its transaction timed out")
        }
        Code::InvalidProducerIdMapping => (Report(Fenced), "this writer was replaced, or its id expired while idle"),

        Code::OffsetOutOfRange => (Report(OutOfRange), "the offset is before its start or past its end"),

        Code::TopicAuthorizationFailed => (Report(Refused), "access is denied by the ACLs of the topic"),
        Code::GroupAuthorizationFailed => (Report(Refused), "access is denied by the ACLs of the group"),
        Code::ClusterAuthorizationFailed => (Report(Refused), "access is denied by the ACLs of the cluster"),
        Code::TransactionalIdAuthorizationFailed => {
            (Report(Refused), "access is denied by the ACLs of the transactional id")
        }
        Code::SaslAuthenticationFailed => (Report(Refused), "the credentials were refused"),
        Code::IllegalSaslState => (Report(Refused), "this listener does not use SASL; check `security.protocol`"),
        Code::MessageTooLarge | Code::RecordListTooLarge => {
            (Report(Refused), "a batch is larger than the topic's `max.message.bytes`")
        }
        Code::InvalidTimestamp => (
            Report(Refused),
            "a timestamp is outside the topic's `message.timestamp.before.max.ms` or `message.timestamp.after.max.ms`",
        ),
        Code::InvalidSessionTimeout => (
            Report(Refused),
            "the session timeout is outside the broker's `group.min.session.timeout.ms` (usually 6 s) and \
             `group.max.session.timeout.ms`",
        ),
        Code::InvalidTransactionTimeout => {
            (Report(Refused), "the timeout is above the broker's `transaction.max.timeout.ms`")
        }
        Code::InconsistentGroupProtocol => (Report(Refused), "another kind of client is using a group of this name"),
        _ => (Report(Refused), "the broker refused it"),
    }
}
