//! One suite for every device, written against the public API.
//!
//! A case is a function of a [`rig::Rig`] that panics if the device misbehaves. `tests/conformance`
//! includes this folder, so it uses nothing else of the command.

pub mod datagrams;
pub mod errors;
pub mod events;
pub mod memory;
pub mod messages;
pub mod one_sided;
pub mod rig;
pub mod settings;
pub mod shared_queues;
pub mod soundness;
pub mod windows;

/// Calls a macro with the list of cases after its own arguments.
macro_rules! with_cases {
    ($then:ident!($($arguments:tt)*)) => {
        $then! { $($arguments)* [
            messages::{
                rc_sends_of_any_size_arrive_whole,
                uc_sends_of_any_size_arrive_whole,
                uc_drops_a_send_that_finds_no_receive,
                immediate_data_arrives_in_host_order,
                inline_bytes_are_free_when_the_post_returns,
                a_gathered_message_is_scattered_in_order,
                slices_leave_the_rest_of_their_buffers_alone,
                a_batch_keeps_its_order_and_stops_at_a_full_queue,
                a_queue_that_is_never_signalled_does_not_fill_for_good,
                unsignalled_buffers_come_back_with_the_next_signal,
                one_thread_posts_while_another_polls,
                each_direction_can_have_its_own_completion_queue,
                a_queue_pair_in_rtr_receives,
                ends_with_different_mtus_and_path_options_agree,
                retry_settings_read_back_from_the_device,
            },
            one_sided::{
                an_rc_write_with_immediate_data_lands_and_says_so,
                a_uc_write_with_immediate_data_lands_and_says_so,
                a_plain_write_leaves_the_peer_undisturbed,
                a_read_fills_as_much_as_the_remote_range,
                more_reads_than_the_device_has_under_way_all_complete,
                unsignalled_reads_come_back_filled_with_the_next_signal,
                a_peer_that_serves_no_reads_is_sent_none,
                atomics_return_what_the_word_held,
                a_fenced_write_waits_for_the_read_before_it,
                relaxed_memory_is_whole_at_the_completion,
                the_callers_memory_is_sent_filled_and_given_back,
                peers_reach_the_callers_memory_as_the_capabilities_say,
                raw_segments_do_what_buffers_do,
                exposed_memory_is_copied_at_any_alignment_and_within_bounds,
            },
            memory::{
                slices_of_any_plain_data_are_sent_and_filled,
                memory_on_demand_works_or_is_refused_by_name,
                a_read_only_file_mapping_is_sent_and_read,
                one_buffer_goes_to_many_peers_and_lives_until_the_last_has_it,
                a_shared_buffer_is_let_go_however_its_request_ends,
                ranges_of_one_buffer_and_pieces_of_all_kinds_are_gathered,
                exposed_memory_is_sent_and_filled_and_outlives_its_requests,
                a_buffer_that_grows_shows_zeros_here_and_to_the_peer,
                threads_write_neighbouring_bytes_of_exposed_memory,
                an_error_about_a_size_names_the_setting_and_a_value_that_works,
            },
            windows::{
                a_window_gives_one_range_and_takes_it_back,
                a_windows_key_gives_nothing_else,
                a_window_works_on_uc,
                a_mistake_with_a_window_is_refused_and_leaves_the_connection_working,
                a_bound_window_its_memory_and_its_queue_pair_go_in_any_order,
            },
            settings::{
                a_queue_pair_is_reset_and_reconnected_in_its_table,
                a_reset_in_place_that_finds_no_room_can_be_repeated,
                the_psn_the_reads_and_the_peers_rights_are_the_builders,
                a_device_lists_its_gids_and_has_a_guid,
            },
            datagrams::{
                a_datagram_fills_a_buffer_of_exactly_its_size,
                a_datagram_is_scattered_after_its_header,
                a_reply_reaches_the_sender,
                a_datagram_with_a_wrong_qkey_or_no_receive_is_dropped,
                a_datagram_past_the_mtu_is_refused,
                a_datagram_too_long_for_its_receive_does_not_overflow,
                multicast_reaches_a_member_until_it_detaches,
                a_completion_names_its_sender,
                a_reply_to_a_multicast_reaches_the_sender,
                a_joined_group_is_heard_until_it_is_left,
            },
            shared_queues::{
                queue_pairs_take_from_one_queue_and_complete_in_any_order,
                falling_below_the_limit_raises_one_event,
                threads_post_to_one_queue_at_once,
                a_reset_queue_pair_takes_no_shared_buffer_with_it,
                datagrams_arrive_through_a_shared_queue,
                a_dropped_queue_pair_takes_no_shared_buffer_with_it,
                a_dropped_completion_queue_takes_no_shared_buffer_with_it,
            },
            events::{
                an_armed_queue_raises_one_event_that_names_it,
                one_thread_waits_for_several_channels,
                a_solicited_arming_ignores_other_messages,
                a_channels_descriptor_works_with_poll,
                the_flushes_of_a_dropped_or_reset_queue_pair_raise_an_event,
                a_queue_without_a_channel_cannot_be_armed,
                taken_and_untaken_events_do_not_block_a_drop,
                the_devices_descriptor_works_with_poll,
                a_peers_access_violation_raises_an_event,
            },
            errors::{
                a_wrong_key_writes_nothing,
                a_write_past_the_end_writes_nothing,
                a_key_gives_only_its_own_rights,
                a_receive_that_is_too_short_fails_both_ends,
                rnr_retry_0_fails_where_7_waits,
                a_peer_that_is_gone_exhausts_the_retries_and_both_ends_are_named,
                a_failed_queue_pair_flushes_all_its_buffers_in_order,
                an_unsignalled_request_that_fails_is_reported_after_those_that_succeeded,
                a_failed_connection_works_again_after_a_reset,
                full_queues_push_back_and_return_the_buffer,
                a_completion_queue_is_never_promised_more_than_it_holds,
                sizes_past_the_devices_limits_are_refused,
                an_unsuitable_request_is_refused_and_leaves_the_queue_working,
            },
            soundness::{
                every_drop_order_with_work_in_flight_frees_all_and_no_sooner,
                objects_outlive_the_device_handles_that_made_them,
                a_queue_pair_that_never_connected_gives_everything_back,
                stale_completions_never_name_a_new_request,
                a_timeout_leaves_the_buffer_with_the_queue,
                a_forgotten_batch_posts_nothing,
                a_panic_in_a_batch_posts_what_it_held,
                objects_of_another_domain_or_device_are_refused,
                a_destination_that_outlives_its_domain_is_refused_by_the_next,
                a_peer_cannot_reach_another_domains_memory,
                a_peer_cannot_write_a_buffer_that_it_may_read,
                a_late_write_finds_its_key_dead,
                a_late_write_misses_memory_that_was_given_back,
                a_late_read_finds_its_key_dead,
                a_buffer_that_was_flushed_in_mid_transfer_is_never_written_again,
                queue_pairs_dropped_while_another_thread_polls_end_each_request_once,
                memory_of_the_devices_own_has_its_pages_to_itself,
                a_forked_child_does_not_disturb_posted_buffers,
            },
        ]}
    };
}
pub(crate) use with_cases;
