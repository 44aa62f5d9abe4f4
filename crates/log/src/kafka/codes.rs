//! Kafka's error codes, sorted by the recovery that each needs.

use std::fmt::Display;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;

use crate::{LogError, Recovery, Result};

/// What the client does about a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    /// The error is transient. Look up the leader or coordinator again, and repeat the same request.
    Reroute,
    /// The last transaction's markers are being written. Repeat the same request very soon.
    Wait,
    /// Repeating it would not help, so the caller decides.
    Fail(Recovery),
}

/// What to do about `code`. `None` if it is no error.
pub fn reaction(code: i16) -> Option<Reaction> {
    Code::try_from_code(code).map(|code| classify(code).0)
}

/// Turns any code but NONE into an error about `subject`, with the broker's own words if it gave any.
pub fn check(code: i16, detail: Option<&StrBytes>, subject: impl Display) -> Result<()> {
    let Some(code) = Code::try_from_code(code) else { return Ok(()) };
    let (reaction, meaning) = classify(code);
    let recovery = match reaction {
        Reaction::Reroute | Reaction::Wait => Recovery::Retry,
        Reaction::Fail(recovery) => recovery,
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

/// The error for a reply that leaves out something that was asked for. A missing answer never counts as success.
pub fn unanswered(subject: impl Display) -> LogError {
    retry(format!("{subject}: the broker's reply left it out"))
}

/// The reaction to each code, and the code's meaning in words for the user.
fn classify(code: Code) -> (Reaction, &'static str) {
    use Reaction::{Fail, Reroute, Wait};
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
        | Code::TransactionAbortable => (Fail(Retry), "the broker lost track of the transaction"),
        Code::UnknownServerError => (Fail(Retry), "the broker failed, and its log says why"),

        Code::IllegalGeneration | Code::RebalanceInProgress => (Fail(Rejoin), "the group has rebalanced"),

        Code::UnknownMemberId | Code::GroupIdNotFound => (Fail(Fenced), "this member is no longer in the group"),
        Code::FencedInstanceId => (Fail(Replaced), "another member has joined with this one's instance id"),
        // Which of these a replaced writer hears depends on the request and the protocol.
        Code::ProducerFenced | Code::InvalidProducerEpoch | Code::InvalidTxnState => {
            (Fail(Fenced), "this writer was replaced, or its transaction timed out")
        }
        Code::InvalidProducerIdMapping => (Fail(Fenced), "this writer was replaced, or its id expired while idle"),

        Code::OffsetOutOfRange => (Fail(OutOfRange), "the offset is before its start or past its end"),

        Code::TopicAuthorizationFailed => (Fail(Refused), "access is denied by the ACLs of the topic"),
        Code::GroupAuthorizationFailed => (Fail(Refused), "access is denied by the ACLs of the group"),
        Code::ClusterAuthorizationFailed => (Fail(Refused), "access is denied by the ACLs of the cluster"),
        Code::TransactionalIdAuthorizationFailed => {
            (Fail(Refused), "access is denied by the ACLs of the transactional id")
        }
        Code::SaslAuthenticationFailed => (Fail(Refused), "the credentials were refused"),
        Code::IllegalSaslState => (Fail(Refused), "this listener does not use SASL; check `security.protocol`"),
        Code::MessageTooLarge | Code::RecordListTooLarge => {
            (Fail(Refused), "a batch is larger than the topic's `max.message.bytes`")
        }
        Code::InvalidTimestamp => (
            Fail(Refused),
            "a timestamp is outside the topic's `message.timestamp.before.max.ms` or `message.timestamp.after.max.ms`",
        ),
        Code::InvalidSessionTimeout => (
            Fail(Refused),
            "the session timeout is outside the broker's `group.min.session.timeout.ms` (usually 6 s) and \
             `group.max.session.timeout.ms`",
        ),
        Code::InvalidTransactionTimeout => {
            (Fail(Refused), "the timeout is above the broker's `transaction.max.timeout.ms`")
        }
        Code::InconsistentGroupProtocol => (Fail(Refused), "another kind of client is using a group of this name"),
        _ => (Fail(Refused), "the broker refused it"),
    }
}
