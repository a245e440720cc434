# Salt's keys that saltern does not serve natively, from the option tables and the source of 3006
# and 3008. An unsupported key under `keys` is reported unless it is empty or false. A key under
# `unless` is reported unless it has one of the listed values. The report is an error if ignoring
# the key would grant access or give a wrong result, and otherwise a warning.

- support: python
  keys: >
    allow_undefined django_auth_path django_auth_settings eauth_acl_module eauth_tokens eauth_tokens.cache_driver
    eauth_tokens.cluster_id engines event_return event_return_blacklist event_return_whitelist exclude_ext_pillar
    ext_job_cache ext_pillar_first external_auth gpg_cache gpg_cache_backend gpg_cache_ttl
    keep_acl_in_token master_job_cache master_tops master_tops_first pass_dir pass_gnupghome pass_strict_fetch
    pass_variable_prefix peer_run permissive_acl pillar_cache pillar_cache_backend pillar_cache_ttl pillar_opts schedule
    thorium_interval thorium_roots thorium_top thoriumenv token_expire token_expire_user_override use_yamlloader_old
    disable_matchers disable_pillars disable_renders pillar
    extension_modules module_dirs render_dirs returner_dirs runner_dirs utils_dirs

- support: python
  # These belong to caches, to file server backends, and to the logs and processes of plug-ins.
  keys: >
    azurefs azurefs_update_interval cache ext_processes fileserver_dirs hgfs_base hgfs_branch_method hgfs_mountpoint
    hgfs_remotes hgfs_root hgfs_saltenv_blacklist hgfs_saltenv_whitelist hgfs_update_interval log_granular_levels
    minionfs_blacklist minionfs_env minionfs_mountpoint minionfs_update_interval minionfs_whitelist mmap_cache_key_size
    mmap_cache_max_segment_bytes mmap_cache_size mmap_cache_slot_size s3fs_update_interval svnfs_branches
    svnfs_mountpoint svnfs_remotes svnfs_root svnfs_saltenv_blacklist svnfs_saltenv_whitelist svnfs_tags svnfs_trunk
    svnfs_update_interval

- support: stock
  # `salt-syndic` reads these, and `salt` reads `syndic_wait`.
  keys: >
    syndic_event_forward_timeout syndic_failover syndic_finger syndic_forward_all_events syndic_jid_forward_cache_hwm
    syndic_log_file syndic_master syndic_pidfile syndic_retries syndic_sock_dir syndic_user syndic_wait

- support: unsupported
  error: true
  consequence: stock commands would look for keys or pillars where saltern does not put them; remove it, or stay with salt-master
  keys: >
    pillar.cache_driver
  unless:
    keys.cache_driver: [localfs_key]

- support: unsupported
  error: true
  consequence: saltern speaks ZeroMQ alone; remove it, or stay with salt-master
  keys: >
    disable_aes_with_tls ssl transport_opts
  unless:
    transport: [zeromq]
    ipc_mode: [ipc]

- support: unsupported
  error: true
  consequence: saltern's own cluster is `saltern.cluster`; remove it, or stay with salt-master
  keys: >
    cluster_id cluster_mode

- support: unsupported
  error: true
  consequence: it restricts access, and saltern cannot enforce it; remove it, or stay with salt-master
  keys: >
    auth.enable_expanded_auth_matching client_acl client_acl_blacklist fips_mode
    request_server_aes_session
  unless:
    auth_mode: [1]

- support: unsupported
  consequence: saltern takes version 3 of the protocol and no other, which needs minions of 3006.12, 3007.4 or later
  unless:
    minimum_auth_version: [3]

- support: unsupported
  consequence: it has no effect; stay with salt-master if you rely on it
  keys: >
    archive_jobs auth_events_pend_autosign_grains discovery dummy_pub
    enable_ssh_minions master_stats unique_jid

- support: unsupported
  consequence: it tunes something that saltern lacks, or does in another way; you can remove it
  keys: >
    cluster_auto_replace_voters cluster_demote_cooldown cluster_encryption_algorithm cluster_isolated_filesystem
    cluster_key_pass cluster_max_log_size cluster_max_voters cluster_min_voters cluster_peers cluster_pki_dir
    cluster_pool_port cluster_pub_fingerprint cluster_secret cluster_voter_health_check_interval cluster_voter_timeout
    detect_remote_minions git_pillar_depth git_pillar_disable_saltenv_mapping git_pillar_global_lock git_pillar_pubkey
    git_pillar_verify_config gitfs_depth gitfs_global_lock gitfs_pubkey master_stats_event_iter reactor_refresh_interval
    reactor_worker_threads remote_minions_port


    tcp_master_pub_port tcp_master_publish_pull tcp_master_pull_port tcp_master_workers

- support: unsupported
  consequence: saltern has its own log lines; see `saltern.log_format`, and rotate with logrotate
  keys: >
    log_datefmt log_datefmt_logfile log_fmt_console log_fmt_jid log_fmt_logfile log_fmt_minion_id
    log_rotate_backup_count log_rotate_max_bytes

- support: unsupported
  consequence: see `saltern.metrics`
  keys: >
    metrics tracing

- support: unsupported
  consequence: it tunes a part of salt-master that saltern does not have; you can remove it
  keys: >
    cache_sreqs client_acl_verify con_cache event_publisher_niceness event_return_niceness fileserver_interval
    fileserver_list_cache_time fileserver_update_niceness fileserver_verify_config ipc_write_buffer key_cache
    loop_interval maintenance_interval maintenance_niceness master_async_mworker master_mworker_max_inflight
    mworker_niceness mworker_queue_niceness pillar_version pub_hwm pub_server_niceness pub_server_write_queue_size
    publish_drain_timeout reactor_niceness req_server_niceness search serial sock_pool_size
    worker_pools worker_pools_enabled zmq_monitor event_return_queue event_return_queue_max_seconds memcache_debug
    memcache_expire_seconds memcache_full_cleanup memcache_max_items

- support: unsupported
  consequence: git is run without a terminal; use a key with no passphrase, or an ssh agent
  keys: git_pillar_passphrase gitfs_passphrase

- support: python
  # Salt's loader, its own grains and its libraries read these, in plug-ins as in stock commands.
  keys: >
    append_domain auth_dirs aws.kmw.keyid ca_bundle ca_bundle_url cache_dirs cmd_safe conf_file config_dir cython_enable
    disable_modules disable_returners enable_fqdns_grains enable_gpu_grains enable_lspci enable_zip_modules engines_dirs
    executor_dirs extmod_blacklist extmod_whitelist features file_client fileserver_ftp_timeout grains
    grains_blacklist grains_cache grains_cache_expiration grains_deep_merge grains_dirs http_connect_timeout
    http_max_body http_request_timeout id id_function lazy_loader_strict_matching master_type matchers_dirs
    minion_id_caching minion_id_lowercase minion_id_remove_domain modules_dirs no_proxy optimization_order
    pass_to_ext_pillars pillar_dirs providers proxy_host proxy_password proxy_port proxy_username queue_dirs queues_dirs
    rawmodule_dirs register_returner runner_returns runners_dirs s3.buckets s3.https_enable s3.key s3.keyid s3.location
    s3.path_style s3.s3_cache_expire s3.s3_sync_on_update s3.service_url s3.verify_ssl sdb_dirs serializers_dirs
    ssh_merge_pillar stateconf_end_marker stateconf_goal_state stateconf_start_state stateconf_state_func states_dirs
    thorium_dirs thorium_recompile tokens_dirs top_dirs use_master_when_local use_os_truststore verify_ssl virtual_timer
    wheel_dirs whitelist_modules

- support: unsupported
  consequence: saltern refuses range targets; use nodegroups
  keys: range_server

- support: unsupported
  consequence: saltern checks a minion's signature by the algorithm that the minion names; you can remove it
  unless:
    signing_algorithm: [PKCS1v15-SHA1]

- support: unsupported
  consequence: salt-master overwrites it too, with a directory under `cachedir`; you can remove it
  keys: syndic_dir token_dir

- support: unsupported
  consequence: saltern runs none of Salt's log handlers; forward the journal, syslog or `log_file`
  keys: fluent_handler log_handlers_dirs logstash_udp_handler logstash_zmq_handler sentry_handler

- support: unsupported
  consequence: saltern looks at each batch every 5 s; you can remove it
  unless:
    batch_manager_loop_interval: [5]

- support: unsupported
  consequence: see `saltern.heartbeat` and `tcp_keepalive`
  keys: zmq_heartbeat_ivl zmq_heartbeat_timeout

- support: unsupported
  consequence: it belongs to a backend, a mode or a process of salt-master that saltern does not have; you can remove it
  keys: >
    cluster_election_max cluster_election_min cluster_join_timeout cluster_port mmap_key_id_size
    mmap_key_max_segment_bytes mmap_key_size mmap_key_slot_size resource_index_primary_capacity
    resource_index_primary_slot_size resource_registry_compact_load_factor resource_registry_compact_min_interval
    resource_registry_compact_tombstone_ratio resources_dirs run_schedule_jobs_in_background

- support: stock
  keys: >
    acceptance_wait_time acceptance_wait_time_max add_proxymodule_to_opts always_verify_signature api_logfile
    api_pidfile append_minionid_config_dirs auth_retries auth_safemode auth_timeout auth_tries autoload_dynamic_modules
    autosign_grains backup_mode beacons_before_connect beacons_dirs bootstrap_delay cache_jobs clean_dynamic_modules
    cli_summary clouds_dirs color color_theme disabled_requisites enable_legacy_startup_events encryption_algorithm
    event_match_type extra_filerefs force_color formula_path git_pillar_provider gitfs_provider global_state_conditions
    grains_refresh_every grains_refresh_pre_exec ignore_host_keys key_logfile known_hosts_file local lock_saltenv master
    master_alive_interval master_failback master_failback_interval master_finger master_port master_roots master_shuffle
    master_tries master_uri_format metaproxy_dirs min_extra_mods mine_enabled mine_interval mine_return_job
    minion_jid_queue_hwm minion_memory_headroom minion_memory_max minion_restart_command minion_sign_messages
    module_executors modules_max_memory multifunc_ordered multiprocessing nested_indent netapi_allow_raw_shell
    netapi_dirs netapi_enable_clients no_color no_host_keys out.table.labels_key out.table.nested_indent
    out.table.rows_key out.table.title output output_dirs output_file output_indent outputter_dirs password
    pillar_mask_output pillar_path ping_interval pkgdb_dirs pkgfiles_dirs process_count_max proxy_always_alive
    proxy_deep_merge_pillar_in_opts proxy_dirs proxy_keep_alive proxy_keep_alive_interval proxy_merge_grains_in_module
    proxy_merge_pillar_in_opts proxy_merge_pillar_in_opts_strategy proxy_mines_pillar pub_ret publish_timeout
    rand_thin_dir random_master random_reauth_delay random_startup_delay reactor_path recon_default recon_max
    recon_randomize regen_thin rejected_retry relenv relenv_kernel relenv_os_arch request_channel_timeout
    request_channel_tries resolve_dns_fallback resource_pillar_key rest_cherrypy rest_timeout rest_tornado rest_wsgi
    restart_on_error retry_dns retry_dns_count return return_retry_timer return_retry_timer_max return_retry_tries
    roster roster_defaults roster_dir roster_dirs roster_domain roster_file roster_order rosters salt_cp_chunk_size
    saltpip_allow_find_links saltpip_disable_pip_version_check saltpip_no_deps saltpip_no_index saltpip_use_pythonpath
    scheduler_before_connect show_jid show_timeout sls_list snapper_states snapper_states_config source_address
    source_interface_name source_ip source_publish_port source_ret_port spm_build_dir spm_build_exclude spm_cache_dir
    spm_conf_file spm_db spm_db_provider spm_default_include spm_files_provider spm_gid spm_logfile spm_node_type
    spm_repo_dups spm_repos_config spm_share_dir spm_uid ssh_config_file ssh_ext_alternatives ssh_identities_only
    ssh_keepalive ssh_keepalive_count_max ssh_keepalive_interval ssh_key_deploy ssh_known_hosts_file ssh_list_nodegroups
    ssh_log_file ssh_max_procs ssh_minion_opts ssh_options ssh_passwd ssh_port ssh_priv ssh_priv_passwd
    ssh_remote_port_forwards ssh_run_pre_flight ssh_scan_ports ssh_scan_timeout ssh_sudo ssh_sudo_user ssh_timeout
    ssh_update_roster ssh_use_home_key ssh_user ssh_wipe start_event_grains startup_states state_compress_ids
    state_max_parallel state_output state_output_diff state_output_exclude state_output_pct state_output_profile
    state_output_terse state_queue state_tabular state_verbose strip_colors sudo_user tcp_authentication_retries
    tcp_pub_port tcp_pull_port tcp_reconnect_backoff test thin_dir thin_exclude_saltexts thin_extra_mods
    thin_saltext_allowlist thin_saltext_blocklist token_file top_file update_restart_services update_url username
    verify_master_pubkey_sign whitelist_state_modules winrepo_branch winrepo_cache_expire_max winrepo_cache_expire_min
    winrepo_cachefile winrepo_depth winrepo_dir winrepo_dir_ng winrepo_fallback winrepo_insecure_auth
    winrepo_installer_cache_expire winrepo_passphrase winrepo_password winrepo_privkey winrepo_provider winrepo_proxy
    winrepo_pubkey winrepo_refspecs winrepo_remotes winrepo_remotes_ng winrepo_source_dir winrepo_ssl_verify
    winrepo_user wrapper_dirs
