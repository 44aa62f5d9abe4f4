//! One suite that every log must pass, through the traits alone.
//!
//! It asserts only what Kafka gives: offsets may have gaps, a commit or a deletion may take a moment to show, a fault
//! may be found by `append` or by `commit`, and sessions have a shortest timeout. Each case has names of its own, so
//! all can share one broker. A case that [`suite`] does not list is reported as dead code.

mod fixture;
pub mod group;
pub mod reads;
pub mod statics;
pub mod topics;
pub mod transactions;

pub use fixture::*;

/// Declares every case as a test. `$run` names an async function beside the call, which opens a log and gives it to
/// one case:
///
/// ```text
/// async fn run(case: impl AsyncFnOnce(Fixture)) {
///     case(Fixture::new(open_log().await, MIN_SESSION_TIMEOUT)).await;
/// }
/// contract::suite!(#[tokio::test] run);
/// ```
macro_rules! suite {
    (#[$test:meta] $run:ident) => {
        $crate::contract::suite!(#[$test] #[cfg(test)] $run);
    };
    (#[$test:meta] #[$more:meta] $run:ident) => {
        $crate::contract::suite!(@cases #[$test] #[$more] $run, topics:
            are_created_once_and_listed_in_order
            a_missing_one_is_named_and_spoils_no_other_answer
            a_users_topic_is_taken_as_it_is
            a_retention_is_set_at_creation_or_later_but_not_on_an_internal_topic
            an_internal_topic_that_does_not_fit_is_refused
            a_dot_and_an_underscore_collide
            racing_creators_get_the_same_topic
            one_made_again_is_empty_and_has_another_id
            a_late_deletion_spares_the_one_made_anew
        );
        $crate::contract::suite!(@cases #[$test] #[$more] $run, reads:
            records_come_back_as_written_in_every_codec
            a_fetch_may_start_inside_a_batch
            a_small_limit_gives_one_batch_at_a_time
            a_fetch_that_does_not_wait_may_be_empty
            a_fetch_waits_for_a_commit_to_its_own_partition
            waiting_fetches_delay_no_other
            a_dropped_fetch_takes_nothing_from_the_next
            a_waiting_fetch_ends_when_its_topic_is_deleted
            what_is_not_there_is_an_error_even_for_a_waiting_fetch
            a_time_finds_the_first_record_that_is_no_older
            trimming_moves_the_start_and_never_back
            mirrored_offsets_change_nothing_that_is_read
        );
        $crate::contract::suite!(@cases #[$test] #[$more] $run, transactions:
            a_commit_shows_every_partition_and_says_where_each_ends
            an_aborted_one_is_never_seen
            a_reader_that_begins_at_the_latest_gets_all_of_an_open_one
            ending_one_that_never_began_does_nothing
            interleaved_writers_end_their_own_transactions
            many_in_a_row_keep_their_order
            a_large_one_is_all_or_nothing_too
            a_refused_write_names_its_topic_and_aborts_the_rest
            a_batch_of_the_size_that_the_topic_allows_is_taken
            a_new_writer_fences_the_old_and_ends_its_transaction
            a_dropped_commit_is_settled_once_a_new_writer_is_open
        );
        $crate::contract::suite!(@cases #[$test] #[$more] $run, group:
            a_lone_member_leads_and_each_join_is_a_generation
            a_newcomer_or_any_member_can_begin_a_round
            a_member_that_the_leader_leaves_out_gets_nothing
            a_round_that_is_overtaken_must_be_joined_again
            heartbeats_keep_a_member_past_its_session_timeout
            a_silent_member_is_removed_fenced_and_comes_back_as_another
            a_removed_member_is_told_so_before_it_gets_another_id
            a_leader_that_leaves_is_replaced_at_once_and_fenced
            only_the_current_generation_commits
            the_fence_is_checked_at_the_commit_and_not_before
        );
        $crate::contract::suite!(@cases #[$test] #[$more] $run, statics:
            a_restart_gets_the_old_assignment_and_begins_no_round
            the_replaced_member_is_told_so_and_cannot_commit
            a_restart_during_a_round_takes_part_in_it
            one_whose_session_ran_out_comes_back_as_a_newcomer
            one_that_leaves_frees_its_place_at_once
        );
    };
    (@cases #[$test:meta] #[$more:meta] $run:ident, $area:ident: $($case:ident)*) => {
        mod $area {
            $(
                #[$test]
                #[$more]
                async fn $case() {
                    $crate::contract::in_time(super::$run($crate::contract::$area::$case)).await;
                }
            )*
        }
    };
}
pub(super) use suite;
