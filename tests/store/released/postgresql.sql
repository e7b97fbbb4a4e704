CREATE TABLE public.session_router_approvals (
    id text NOT NULL,
    inbox text NOT NULL,
    origin text NOT NULL,
    call_id text NOT NULL,
    fingerprint text NOT NULL,
    about text NOT NULL,
    private text,
    asked_at double precision NOT NULL,
    deadline double precision NOT NULL,
    state text NOT NULL,
    answer text,
    for_session integer DEFAULT 0 NOT NULL,
    receipt text,
    settled_at double precision
);
CREATE TABLE public.session_router_conversation_messages (
    id text NOT NULL,
    place integer NOT NULL,
    body text NOT NULL
);
CREATE TABLE public.session_router_conversations (
    id text NOT NULL,
    writer text NOT NULL,
    version text NOT NULL,
    head text NOT NULL,
    saved_at double precision NOT NULL
);
CREATE TABLE public.session_router_extensions (
    name text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE public.session_router_letters (
    id text NOT NULL,
    service text NOT NULL,
    session text NOT NULL,
    place bigint NOT NULL,
    body text,
    awaited integer NOT NULL,
    alike integer,
    patience double precision DEFAULT 0 NOT NULL,
    event text DEFAULT ''::text NOT NULL,
    refusal text,
    outcome text
);
CREATE TABLE public.session_router_records (
    scope text NOT NULL,
    kind text NOT NULL,
    name text NOT NULL,
    fingerprint text NOT NULL,
    holder text,
    lease_until double precision DEFAULT 0 NOT NULL,
    overdue integer DEFAULT 0 NOT NULL,
    value text,
    closed integer DEFAULT 0 NOT NULL,
    expires_at double precision NOT NULL
);
CREATE TABLE public.session_router_replicas (
    id text NOT NULL,
    service text NOT NULL,
    lease_until double precision NOT NULL,
    willing_until double precision NOT NULL
);
CREATE TABLE public.session_router_schema (
    version integer NOT NULL
);
CREATE TABLE public.session_router_seen (
    service text NOT NULL,
    session text NOT NULL,
    names text NOT NULL
);
CREATE TABLE public.session_router_sessions (
    service text NOT NULL,
    id text NOT NULL,
    state text DEFAULT 'live'::text NOT NULL,
    owner text,
    epoch bigint DEFAULT 0 NOT NULL,
    asked bigint DEFAULT 1 NOT NULL,
    noticed bigint DEFAULT 0 NOT NULL,
    served bigint DEFAULT 0 NOT NULL,
    verdict text,
    marker text DEFAULT ''::text NOT NULL,
    changed_at double precision DEFAULT 0 NOT NULL
);
INSERT INTO public.session_router_approvals VALUES ('bd48dd0be7c9985671c9', 'shop', 'sesn_1e7ad415b77d41e6eece328b', 'sevt_1e7ad415b755d449a1515607', '18a00cdbdf3e502a2c346d09a25aec35912508777bb659de88af206a9a8b5d9c', '{"thread_id": "sthr_1e7ad415b74d2b9d1beb3711", "agent": "lead", "tool": "bash", "rule": ""}', NULL, 1799219186.270454, 1799222784.270454, 'allowed', '{"by": "ana", "reason": ""}', 1, 'afc995e1c1d4c59732b0525e5e5c9af2', 1799219186.322599);
INSERT INTO public.session_router_approvals VALUES ('a5a2144536691b0577eb', 'shop', 'sesn_1e7ad415b77aaf0e1fb797fa', 'sevt_1e7ad415b79edfa36cf55b15', '18a00cdbdf3e502a2c346d09a25aec35912508777bb659de88af206a9a8b5d9c', '{"thread_id": "sthr_1e7ad415b7ba26d835e8579a", "agent": "lead", "tool": "bash", "rule": ""}', '{"input": {"command": "ls"}, "why": "Shell access"}', 1799219186.354571, 1799222784.354571, 'pending', NULL, 0, NULL, NULL);
INSERT INTO public.session_router_conversation_messages VALUES ('ticket-42', 0, '{"role":"user","content":"Charge C3"}');
INSERT INTO public.session_router_conversation_messages VALUES ('ticket-42', 1, '{"role":"assistant","content":[{"type":"tool_use","name":"charge","input":{"order":"C3"},"id":"toolu_1e7ad415b7dfe1b391725f0a"}]}');
INSERT INTO public.session_router_conversation_messages VALUES ('ticket-42', 2, '{"role":"user","content":[{"type":"tool_result","tool_use_id":"toolu_1e7ad415b7dfe1b391725f0a","content":[{"type":"text","text":"Charged C3 in Київ"}]}]}');
INSERT INTO public.session_router_conversation_messages VALUES ('ticket-42', 3, '{"role":"assistant","content":[{"type":"text","text":"It is charged."}]}');
INSERT INTO public.session_router_conversations VALUES ('ticket-42', 'd1e9760fcc55186285cd379aeddde1a7', '94b7b982544fe4b6161a0224c6b60b9f', '{"age":0.000010680000059437589,"lapse":"","notes":{"container":null,"ended":false,"malformed":[],"paused":false,"prefix":"902caf54314d47a2d4e78429c54821fb771da86b89bdb60117b17d9e01958e95","suspects":[]},"position":{"fingerprint":"00475c7c965fa9ff774e2838cb88e2d8c24ee35a58a158ac63d5d414f0294293","length":4,"message_id":"msg_1e7ad415b79145deb3ab1b2c"}}', 1799219192.338973);
INSERT INTO public.session_router_extensions VALUES ('service', 1);
INSERT INTO public.session_router_extensions VALUES ('approvals', 1);
INSERT INTO public.session_router_extensions VALUES ('conversations', 1);
INSERT INTO public.session_router_letters VALUES ('05f8173105e156d649a42179b73d6733', 'http://released.invalid shop', 'sesn_1e7ad415b77d41e6eece328b', 2, NULL, 0, 0, 15, 'sevt_1e7ad415b7d480869b38fe80', NULL, NULL);
INSERT INTO public.session_router_letters VALUES ('0c86cb26189aa81eaf1ccedb9c4adbf1', 'http://released.invalid shop', 'sesn_1e7ad415b798b33c0a14b90a', 2, '[{"type": "user.message", "content": [{"type": "text", "text": "Queued"}]}]', 0, NULL, 0, '', NULL, NULL);
INSERT INTO public.session_router_records VALUES ('http://released.invalid sesn_1e7ad415b77d41e6eece328b', 'key', '1536f57bdf729eb65cc9944a2c2fc503c026ebd4c74ad4d6250d3e2fceafb90d', '', 'e9d03ee3fc020c783a3c8563b1749c45', 1799219196.254118, 0, '{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_1e7ad415b73dfabc935ddd72","content":[{"type":"text","text":"Charged A1 in Київ"}]},"input":"1ff0e96ed48292671c9856dc281465a66620ff118dd826662cf05bf2461dac56"}', 0, 1830755186.256885);
INSERT INTO public.session_router_records VALUES ('http://released.invalid', 'key', '8dccc14e525160fbba4fa5a3a387da2d8cc9438bb58d01ac2409df914a977bc4', '', '31020811a7433133f32117a3f2b5cd68', 1799219196.265392, 0, '{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_1e7ad415b7b341faff0ac0f1","content":[{"type":"text","text":"Paid 7"}]},"input":"71b463b9ccfbc9141b39b935536d47be1b79acf7f4fa687f559b94639db6f592"}', 0, 1799305586.266274);
INSERT INTO public.session_router_records VALUES ('http://released.invalid sesn_1e7ad415b72975d2d86dbf11', 'key', '1ca5ba56088a25bcb5ea595f624f3f011bc61291379cd17b2373edba6f212f4f', '', 'd792207e90fe89b29d1ef920ded3d69f', 1799219196.687467, 0, '{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_1e7ad415b70361522cc0f859","content":[{"type":"text","text":"Charged B2 in Київ"}]},"input":"68335b5b3aa8e178c3da9a2549155e297bae0110b95612b3494c37a3fedabc47"}', 0, 1830755186.688369);
INSERT INTO public.session_router_records VALUES ('http://released.invalid sesn_1e7ad415b72975d2d86dbf11', 'result', 'sevt_1e7ad415b70361522cc0f859', '68335b5b3aa8e178c3da9a2549155e297bae0110b95612b3494c37a3fedabc47', '866aab9d6c213b6f967a3728e234873e', 1799219196.68666, 0, '{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_1e7ad415b70361522cc0f859","content":[{"type":"text","text":"Charged B2 in Київ"}]}', 0, 1830755186.689142);
INSERT INTO public.session_router_records VALUES ('http://released.invalid sesn_1e7ad415b77d41e6eece328b', 'result', 'sevt_1e7ad415b73dfabc935ddd72', '1ff0e96ed48292671c9856dc281465a66620ff118dd826662cf05bf2461dac56', '15c8682d218ac795e073310c0732b6d9', 1799219196.252712, 0, NULL, 1, 1801811187.264517);
INSERT INTO public.session_router_records VALUES ('http://released.invalid sesn_1e7ad415b77d41e6eece328b', 'decision', 'sevt_1e7ad415b755d449a1515607', 'bcb72e10b8ed9aed0cb81010b3a18271c9597f08c3f0d3634313d2258f76db9e?', NULL, 0, 0, '{"type":"user.tool_confirmation","tool_use_id":"sevt_1e7ad415b755d449a1515607","result":"allow"}', 1, 1801811187.265337);
INSERT INTO public.session_router_records VALUES ('http://released.invalid sesn_1e7ad415b77d41e6eece328b', 'result', 'sevt_1e7ad415b7b341faff0ac0f1', '71b463b9ccfbc9141b39b935536d47be1b79acf7f4fa687f559b94639db6f592', 'b204149a3d17f63685634f589eb7cb2a', 1799219196.264179, 0, NULL, 1, 1801811187.265626);
INSERT INTO public.session_router_records VALUES ('conversation ticket-42', 'key', '51c20a9c0b9ae59cc48116ae82bf3feabba1a4904b0f6df1f6cbcc6a958ffe28', '', 'e8728b747b3353aab6570f0adabd8573', 1799219202.331378, 0, '{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"toolu_1e7ad415b7dfe1b391725f0a","content":[{"type":"text","text":"Charged C3 in Київ"}]},"input":"020166e45f71528d27102eeca80d83188cfdaddc8c54efdb29ce246f1a70ae4e"}', 0, 1830755192.333865);
INSERT INTO public.session_router_records VALUES ('conversation ticket-42', 'result', 'toolu_1e7ad415b7dfe1b391725f0a', '020166e45f71528d27102eeca80d83188cfdaddc8c54efdb29ce246f1a70ae4e', '1a4835cf2d92376f30fdfb57de28f6e7', 1799219202.330262, 0, NULL, 1, 1801811192.342453);
INSERT INTO public.session_router_schema VALUES (1);
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b70a5d2f6baa9455', '7625db4dbb4a0ba4 6bbd4318422e1f57 261ed90ea1bab63e c11bdc2ec7096205');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b737ebdce87a1613', 'dd2aef706ce1b7d5 a9a20a00d84a82d0 d900fadf72d6501b 69641dff8e261230 a4f62c9195aedc51');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b7259f43e6f4590b', '5938ced3d6ae7eca 3e92dfd6169be541 3bdd1e6c820e0ea7 29350035df7523fe 41e42fcfed52f3d1');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b73458a7e9bb17bc', '1c28b347f182f686 ca6f6d0fc452953d 7628bff396ebb6ac d897460c2c7491ff');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b7d71037b83e90ec', 'b09c4076af6d0e76 c5558b50e71f5c39 9e3938d855995cd0 998b33f7664ee0ac 970016d8413233b2 f42f2f8bee2ab3b1 5e16640cd069d703');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b738c1969148624f', '606609f966d62ffe 54a58ce7813c50e6 5574f8065de5806b aa3b8ca25c20e2da b8c1483b56e25852 d6127c2d129db84f');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b77d41e6eece328b', '4431f52af026a72c d43716bd1df8d0ba da81a65780032e28 cec2e0d4af538a4c 572d2eabe8749b52');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b77d41e6eece328b', '797382ff430295e9 dd77c5bc47640961 c332cc6935110d90 13c78d32d93f42ae 987590e38d002ec7 f67f5222f7b8f356 46fc8da806637358 9723cf597eb9f370 abe87a9c3ae3cb03 d3ba05ae80cf2d5f afafd1117e7bc83d 518191f0305335dd 2dc2d9dd513cf997 b4fff48e23a688c0 5fb2e06adabff5a7 fee6a43f67c1f1a8 8a5510ea95e6d43e ee5404e8b3e6bec9 1d46dcc8bf24bdb7 c22f7abefa19de35');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b77d41e6eece328b', '07431082488a403e 04869a5038900399 dff1b1dea6a59282 50d6433386f2f110 9ad02cc056a3a802 7cb2b82da18f1f8d a540b33d4c112be3');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b77aaf0e1fb797fa', 'ea5195109bbfe6d5 ed4ef94b67fab6ba ca820df39f183d54 a16ec333f167a107 685125f0e1f8f9cc');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b798b33c0a14b90a', '80beea9b9dc5644b 880e679f5a76e06c 8ade11ca1db9fbac c2ddf8aed4ab827b 56fe1facd68f5c76 3b67b0b1853db08c');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b72975d2d86dbf11', 'e2dedf4ecafad9a9 b4ba81cd1e4748a5 212341165e2c9315 30fd71653cb57c3b eef8d9d0b73d8ed2');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b70a5d2f6baa9455', '279719fe42500057');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b737ebdce87a1613', 'c558b6c27fd59dfd');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b7259f43e6f4590b', '14335a5b104b63e9');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b73458a7e9bb17bc', 'ad722ae498e583ed');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b7d71037b83e90ec', '61f5d88fda205546');
INSERT INTO public.session_router_seen VALUES ('http://released.invalid shop', 'sesn_1e7ad415b77d41e6eece328b', '63646d4df82802e6');
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b7259f43e6f4590b', 'parked', NULL, 1, 1, 1, 1, '{"kind": "Interrupted", "text": "interrupted", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}', '0e80730f0c8d6020', 1799219192.248974);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b73458a7e9bb17bc', 'parked', NULL, 1, 1, 1, 1, '{"kind": "BudgetReached", "text": "budget_reached", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}', 'efd3241496bd375e', 1799219192.249011);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b7d71037b83e90ec', 'parked', NULL, 1, 1, 1, 1, '{"kind": "Unsatisfied", "explanation": "Short", "result": "failed", "text": "unsatisfied", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}', 'c7e49441596dca04', 1799219192.263763);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b77d41e6eece328b', 'parked', NULL, 1, 2, 2, 2, '{"kind": "Done", "text": "parked", "usage": {"active_seconds": 2.0, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 7, "list_cost": {"amount": "3", "currency": "USD"}, "output_tokens": 5}}', 'ecfaa7cd6548b791', 1799219192.263797);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b738c1969148624f', 'ended', NULL, 1, 1, 1, 1, '{"kind": "Terminated", "error": null, "reason": "terminated", "text": "terminated", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}', '', 1799219186.256415);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b72975d2d86dbf11', 'live', NULL, 1, 1, 1, 1, NULL, '', 1799219192.282765);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b77aaf0e1fb797fa', 'live', NULL, 1, 1, 1, 1, NULL, '', 1799219192.282807);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b798b33c0a14b90a', 'live', NULL, 1, 2, 2, 1, '{"kind": "Blocked", "calls": [{"evaluation": null, "id": "sevt_1e7ad415b7786016bb4a06cb", "idempotency_key": "sevt_1e7ad415b7786016bb4a06cb", "input": {"size": 1}, "kind": "custom", "malformed": false, "name": "unregistered", "permission": "allow", "server": null, "thread_id": ""}], "text": "queued_message", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}', '', 1799219192.297644);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b70a5d2f6baa9455', 'parked', NULL, 1, 1, 1, 1, '{"kind": "Refused", "category": "bio", "explanation": "No", "text": "refused", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}', '1fe6a5b56a91a9fb', 1799219192.21704);
INSERT INTO public.session_router_sessions VALUES ('http://released.invalid shop', 'sesn_1e7ad415b737ebdce87a1613', 'parked', NULL, 1, 1, 1, 1, '{"kind": "Failed", "error": {"content_index": null, "credential_id": null, "event_id": null, "mcp_server_name": null, "message": "Overloaded", "repository_url": null, "retry_status": {"type": "exhausted"}, "type": "model_overloaded_error", "vault_id": null}, "stop_reason": "retries_exhausted", "text": "failed", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}', '17fc1272477e2dde', 1799219192.217546);
ALTER TABLE ONLY public.session_router_approvals
    ADD CONSTRAINT session_router_approvals_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.session_router_conversation_messages
    ADD CONSTRAINT session_router_conversation_messages_pkey PRIMARY KEY (id, place);
ALTER TABLE ONLY public.session_router_conversations
    ADD CONSTRAINT session_router_conversations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.session_router_extensions
    ADD CONSTRAINT session_router_extensions_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.session_router_letters
    ADD CONSTRAINT session_router_letters_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.session_router_records
    ADD CONSTRAINT session_router_records_pkey PRIMARY KEY (scope, name, kind, fingerprint);
ALTER TABLE ONLY public.session_router_replicas
    ADD CONSTRAINT session_router_replicas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.session_router_sessions
    ADD CONSTRAINT session_router_sessions_pkey PRIMARY KEY (service, id);
CREATE INDEX session_router_approvals_age ON public.session_router_approvals USING btree (settled_at);
CREATE INDEX session_router_approvals_origin ON public.session_router_approvals USING btree (origin, fingerprint);
CREATE INDEX session_router_approvals_state ON public.session_router_approvals USING btree (state, inbox);
CREATE INDEX session_router_letters_open ON public.session_router_letters USING btree (service, session) WHERE ((body IS NOT NULL) OR (awaited = 1) OR (refusal IS NOT NULL));
CREATE INDEX session_router_letters_session ON public.session_router_letters USING btree (service, session);
CREATE INDEX session_router_records_expiry ON public.session_router_records USING btree (expires_at);
CREATE INDEX session_router_records_scope ON public.session_router_records USING btree (scope, expires_at);
CREATE INDEX session_router_seen_session ON public.session_router_seen USING btree (service, session);
CREATE INDEX session_router_sessions_live ON public.session_router_sessions USING btree (service, owner) WHERE (state = 'live'::text);
CREATE INDEX session_router_sessions_news ON public.session_router_sessions USING btree (owner) WHERE (noticed < asked);
CREATE INDEX session_router_sessions_owned ON public.session_router_sessions USING btree (owner) WHERE (owner IS NOT NULL);
