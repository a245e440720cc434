# Salt's keys that saltern does not serve natively, from the option tables of 3006 and 3008.
# An unsupported key under `keys` is reported unless it is empty or false; one under `unless`, unless it has a listed value.
# It is an error if ignoring it would grant access or give a wrong result, and otherwise a warning.

- support: python
  keys: >
    allow_undefined decrypt_pillar decrypt_pillar_default decrypt_pillar_delimiter decrypt_pillar_renderers
    django_auth_path django_auth_settings eauth_acl_module eauth_tokens eauth_tokens.cache_driver
    eauth_tokens.cluster_id engines event_return event_return_blacklist event_return_whitelist exclude_ext_pillar
    ext_job_cache ext_pillar_first external_auth gpg_cache gpg_cache_backend gpg_cache_ttl gpg_decrypt_must_succeed
    keep_acl_in_token master_job_cache master_tops master_tops_first pass_dir pass_gnupghome pass_strict_fetch
    pass_variable_prefix peer_run permissive_acl pillar_cache pillar_cache_backend pillar_cache_ttl pillar_opts schedule
    thorium_interval thorium_roots thorium_top thoriumenv token_expire token_expire_user_override use_yamlloader_old
    extension_modules module_dirs render_dirs returner_dirs runner_dirs utils_dirs

- support: unsupported
  error: true
  consequence: stock commands would look for keys or minion data where saltern does not put them; remove it, or stay with salt-master
  keys: >
    pillar.cache_driver
  unless:
    cache: [localfs]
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
  consequence: saltern has no syndics and no cluster mode; remove it, or stay with salt-master
  keys: >
    cluster_id cluster_mode order_masters

- support: unsupported
  error: true
  consequence: it restricts access, and saltern cannot enforce it; remove it, or stay with salt-master
  keys: >
    auth.enable_expanded_auth_matching client_acl client_acl_blacklist fips_mode max_minions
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
    archive_jobs auth_events_autosign_grains auth_events_pend_autosign_grains discovery dummy_pub
    enable_ssh_minions master_stats syndic_master unique_jid

- support: unsupported
  consequence: it tunes something that saltern lacks, or does in another way; you can remove it
  keys: >
    azurefs_update_interval cluster_auto_replace_voters cluster_demote_cooldown cluster_encryption_algorithm
    cluster_isolated_filesystem cluster_key_pass cluster_max_log_size cluster_max_voters cluster_min_voters
    cluster_peers cluster_pki_dir cluster_pool_port cluster_pub_fingerprint cluster_secret
    cluster_voter_health_check_interval cluster_voter_timeout detect_remote_minions git_pillar_depth
    git_pillar_disable_saltenv_mapping git_pillar_global_lock git_pillar_pubkey git_pillar_verify_config gitfs_depth
    gitfs_global_lock gitfs_pubkey hgfs_base hgfs_branch_method hgfs_mountpoint hgfs_remotes hgfs_root
    hgfs_saltenv_blacklist hgfs_saltenv_whitelist hgfs_update_interval master_stats_event_iter minionfs_blacklist
    minionfs_env minionfs_mountpoint minionfs_update_interval minionfs_whitelist reactor_refresh_interval
    reactor_worker_threads remote_minions_port s3fs_update_interval svnfs_branches svnfs_mountpoint svnfs_remotes
    svnfs_root svnfs_saltenv_blacklist svnfs_saltenv_whitelist svnfs_tags svnfs_trunk svnfs_update_interval
    syndic_event_forward_timeout syndic_failover syndic_finger syndic_forward_all_events
    syndic_jid_forward_cache_hwm syndic_log_file syndic_pidfile syndic_retries syndic_wait
    tcp_master_pub_port tcp_master_publish_pull tcp_master_pull_port tcp_master_workers

- support: unsupported
  consequence: saltern has its own log lines; see `saltern.log_format`, and rotate with logrotate
  keys: >
    log_datefmt log_datefmt_logfile log_fmt_console log_fmt_jid log_fmt_logfile log_fmt_minion_id
    log_granular_levels log_rotate_backup_count log_rotate_max_bytes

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
    publish_drain_timeout reactor_niceness req_server_niceness roots_update_interval search serial sock_pool_size
    worker_pools worker_pools_enabled zmq_monitor event_return_queue event_return_queue_max_seconds memcache_debug
    memcache_expire_seconds memcache_full_cleanup memcache_max_items

- support: unsupported
  consequence: git is run without a terminal; use a key with no passphrase, or an ssh agent
  keys: git_pillar_passphrase gitfs_passphrase

- support: stock
  keys: >
    acceptance_wait_time acceptance_wait_time_max add_proxymodule_to_opts always_verify_signature api_logfile
    api_pidfile append_minionid_config_dirs auth_retries auth_safemode auth_timeout auth_tries
    autoload_dynamic_modules backup_mode beacons_before_connect bootstrap_delay cache_jobs clean_dynamic_modules
    cli_summary cmd_safe color conf_file cython_enable disable_modules disable_returners disabled_requisites
    enable_fqdns_grains enable_gpu_grains enable_legacy_startup_events enable_lspci enable_zip_modules
    encryption_algorithm event_match_type extmod_blacklist extmod_whitelist features file_client
    global_state_conditions grains grains_blacklist grains_cache grains_cache_expiration grains_deep_merge
    grains_dirs grains_refresh_every grains_refresh_pre_exec http_connect_timeout http_max_body http_request_timeout
    id id_function key_logfile local lock_saltenv master master_alive_interval master_failback
    master_failback_interval master_finger master_port master_roots master_shuffle master_tries master_type
    master_uri_format min_extra_mods mine_enabled mine_interval mine_return_job minion_id_caching
    minion_id_lowercase minion_id_remove_domain minion_jid_queue_hwm minion_memory_headroom minion_memory_max
    minion_restart_command minion_sign_messages modules_max_memory multifunc_ordered multiprocessing
    netapi_allow_raw_shell netapi_enable_clients no_proxy optimization_order output outputter_dirs
    pass_to_ext_pillars password pillar_mask_output ping_interval process_count_max providers proxy_always_alive
    proxy_deep_merge_pillar_in_opts proxy_host proxy_keep_alive proxy_keep_alive_interval
    proxy_merge_grains_in_module proxy_merge_pillar_in_opts proxy_merge_pillar_in_opts_strategy proxy_mines_pillar
    proxy_password proxy_port proxy_username pub_ret publish_timeout queue_dirs random_master random_reauth_delay
    random_startup_delay range_server recon_default recon_max recon_randomize regen_thin rejected_retry
    request_channel_timeout request_channel_tries resolve_dns_fallback resource_pillar_key rest_cherrypy
    rest_timeout rest_tornado rest_wsgi restart_on_error retry_dns retry_dns_count return return_retry_timer
    return_retry_timer_max return_retry_tries roster roster_defaults roster_file
    runner_returns salt_cp_chunk_size saltpip_allow_find_links saltpip_disable_pip_version_check saltpip_no_deps
    saltpip_no_index saltpip_use_pythonpath scheduler_before_connect show_jid show_timeout signing_algorithm
    sls_list snapper_states snapper_states_config source_address source_interface_name source_publish_port
    source_ret_port sqlite_queue_dir ssh_config_file ssh_identities_only ssh_keepalive ssh_keepalive_count_max
    ssh_keepalive_interval ssh_list_nodegroups ssh_log_file ssh_merge_pillar ssh_passwd ssh_port ssh_priv_passwd
    ssh_run_pre_flight ssh_scan_ports ssh_scan_timeout ssh_sudo ssh_sudo_user ssh_timeout ssh_use_home_key ssh_user
    start_event_grains startup_states state_compress_ids state_max_parallel state_output state_output_diff
    state_output_pct state_output_profile state_queue state_verbose states_dirs sudo_user tcp_authentication_retries
    tcp_pub_port tcp_pull_port tcp_reconnect_backoff test thin_exclude_saltexts thin_extra_mods
    thin_saltext_allowlist thin_saltext_blocklist top_file update_restart_services update_url use_master_when_local
    use_os_truststore username verify_env verify_master_pubkey_sign whitelist_modules
    whitelist_state_modules winrepo_branch winrepo_cache_expire_max winrepo_cache_expire_min winrepo_cachefile
    winrepo_depth winrepo_dir winrepo_dir_ng winrepo_fallback winrepo_insecure_auth winrepo_installer_cache_expire
    winrepo_passphrase winrepo_password winrepo_privkey winrepo_proxy winrepo_pubkey winrepo_refspecs
    winrepo_remotes winrepo_remotes_ng winrepo_source_dir winrepo_ssl_verify winrepo_user
