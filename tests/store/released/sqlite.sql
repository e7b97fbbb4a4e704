BEGIN TRANSACTION;
CREATE TABLE session_router_approvals (
                id TEXT PRIMARY KEY,
                inbox TEXT NOT NULL,
                origin TEXT NOT NULL,
                call_id TEXT NOT NULL,
                fingerprint TEXT NOT NULL,
                about TEXT NOT NULL,
                private TEXT,
                asked_at DOUBLE PRECISION NOT NULL,
                deadline DOUBLE PRECISION NOT NULL,
                state TEXT NOT NULL,
                answer TEXT,
                for_session INTEGER NOT NULL DEFAULT 0,
                receipt TEXT,
                settled_at DOUBLE PRECISION
            );
INSERT INTO "session_router_approvals" VALUES('0bf1f3f678abb050d347','shop','sesn_b162c2fd027d41e6eece328b','sevt_b162c2fd0255d449a1515607','18a00cdbdf3e502a2c346d09a25aec35912508777bb659de88af206a9a8b5d9c','{"thread_id": "sthr_b162c2fd024d2b9d1beb3711", "agent": "lead", "tool": "bash", "rule": ""}',NULL,1799219179.276988,1799222777.276988,'allowed','{"by": "ana", "reason": ""}',1,'6ac969cb719a3b4158731203684f8e50',1799219179.3290093);
INSERT INTO "session_router_approvals" VALUES('d60baa7c17106ceb4b23','shop','sesn_b162c2fd027aaf0e1fb797fa','sevt_b162c2fd029edfa36cf55b15','18a00cdbdf3e502a2c346d09a25aec35912508777bb659de88af206a9a8b5d9c','{"thread_id": "sthr_b162c2fd02ba26d835e8579a", "agent": "lead", "tool": "bash", "rule": ""}','{"input": {"command": "ls"}, "why": "Shell access"}',1799219179.3500111,1799222777.3500111,'pending',NULL,0,NULL,NULL);
CREATE TABLE session_router_conversation_messages (id TEXT NOT NULL, place INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (id, place));
INSERT INTO "session_router_conversation_messages" VALUES('ticket-42',0,'{"role":"user","content":"Charge C3"}');
INSERT INTO "session_router_conversation_messages" VALUES('ticket-42',1,'{"role":"assistant","content":[{"type":"tool_use","name":"charge","input":{"order":"C3"},"id":"toolu_b162c2fd02df26f566faf989"}]}');
INSERT INTO "session_router_conversation_messages" VALUES('ticket-42',2,'{"role":"user","content":[{"type":"tool_result","tool_use_id":"toolu_b162c2fd02df26f566faf989","content":[{"type":"text","text":"Charged C3 in Київ"}]}]}');
INSERT INTO "session_router_conversation_messages" VALUES('ticket-42',3,'{"role":"assistant","content":[{"type":"text","text":"It is charged."}]}');
CREATE TABLE session_router_conversations (id TEXT PRIMARY KEY, writer TEXT NOT NULL, version TEXT NOT NULL, head TEXT NOT NULL, saved_at DOUBLE PRECISION NOT NULL);
INSERT INTO "session_router_conversations" VALUES('ticket-42','fc3353f422d4ffdce60b658518f2e83e','68d44d55162b099ef115655a1d3a0b86','{"age":8.066000077633362e-6,"lapse":"","notes":{"container":null,"ended":false,"malformed":[],"paused":false,"prefix":"902caf54314d47a2d4e78429c54821fb771da86b89bdb60117b17d9e01958e95","suspects":[]},"position":{"fingerprint":"00475c7c965fa9ff774e2838cb88e2d8c24ee35a58a158ac63d5d414f0294293","length":4,"message_id":"msg_b162c2fd02b5816ba985ab61"}}',1799219185.3140101);
CREATE TABLE session_router_extensions (name TEXT PRIMARY KEY, version INTEGER NOT NULL);
INSERT INTO "session_router_extensions" VALUES('service',1);
INSERT INTO "session_router_extensions" VALUES('approvals',1);
INSERT INTO "session_router_extensions" VALUES('conversations',1);
CREATE TABLE session_router_letters (
                id TEXT PRIMARY KEY,
                service TEXT NOT NULL,
                session TEXT NOT NULL,
                place BIGINT NOT NULL,
                body TEXT,
                awaited INTEGER NOT NULL,
                alike INTEGER,
                patience DOUBLE PRECISION NOT NULL DEFAULT 0,
                event TEXT NOT NULL DEFAULT '',
                refusal TEXT,
                outcome TEXT
            );
INSERT INTO "session_router_letters" VALUES('cf1a17fb1f96b8188c0e3ce2f5045cd2','http://released.invalid shop','sesn_b162c2fd027d41e6eece328b',2,NULL,0,0,15.0,'sevt_b162c2fd02d480869b38fe80',NULL,NULL);
INSERT INTO "session_router_letters" VALUES('7f81baaf6e7c5d4a54d4cd62cfc6677d','http://released.invalid shop','sesn_b162c2fd0298b33c0a14b90a',2,'[{"type": "user.message", "content": [{"type": "text", "text": "Queued"}]}]',0,NULL,0.0,'',NULL,NULL);
CREATE TABLE session_router_records (
            scope TEXT NOT NULL,
            kind TEXT NOT NULL,
            name TEXT NOT NULL,
            fingerprint TEXT NOT NULL,
            holder TEXT,
            lease_until DOUBLE PRECISION NOT NULL DEFAULT 0,
            overdue INTEGER NOT NULL DEFAULT 0,
            value TEXT,
            closed INTEGER NOT NULL DEFAULT 0,
            expires_at DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (scope, name, kind, fingerprint)
        );
INSERT INTO "session_router_records" VALUES('http://released.invalid sesn_b162c2fd027d41e6eece328b','result','sevt_b162c2fd02ec188ed080e66e','1ff0e96ed48292671c9856dc281465a66620ff118dd826662cf05bf2461dac56','cbf95d77a48eb4cc6640c86f31895a9c',1799219189.2680159,0,NULL,1,1801811180.2740052);
INSERT INTO "session_router_records" VALUES('http://released.invalid sesn_b162c2fd027d41e6eece328b','key','1536f57bdf729eb65cc9944a2c2fc503c026ebd4c74ad4d6250d3e2fceafb90d','','fd61c782b98000bbcec8543bfc3f4f60',1799219189.2699873,0,'{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_b162c2fd02ec188ed080e66e","content":[{"type":"text","text":"Charged A1 in Київ"}]},"input":"1ff0e96ed48292671c9856dc281465a66620ff118dd826662cf05bf2461dac56"}',0,1830755179.2719989);
INSERT INTO "session_router_records" VALUES('http://released.invalid sesn_b162c2fd027d41e6eece328b','result','sevt_b162c2fd02b341faff0ac0f1','71b463b9ccfbc9141b39b935536d47be1b79acf7f4fa687f559b94639db6f592','73c80ddc9d9f33f4da065de887897fb9',1799219189.2740107,0,NULL,1,1801811180.2740052);
INSERT INTO "session_router_records" VALUES('http://released.invalid','key','8dccc14e525160fbba4fa5a3a387da2d8cc9438bb58d01ac2409df914a977bc4','','5aca80372b632320e343dc396a0b924a',1799219189.2740107,0,'{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_b162c2fd02b341faff0ac0f1","content":[{"type":"text","text":"Paid 7"}]},"input":"71b463b9ccfbc9141b39b935536d47be1b79acf7f4fa687f559b94639db6f592"}',0,1799305579.2750166);
INSERT INTO "session_router_records" VALUES('http://released.invalid sesn_b162c2fd027d41e6eece328b','decision','sevt_b162c2fd0255d449a1515607','bcb72e10b8ed9aed0cb81010b3a18271c9597f08c3f0d3634313d2258f76db9e?',NULL,0.0,0,'{"type":"user.tool_confirmation","tool_use_id":"sevt_b162c2fd0255d449a1515607","result":"allow"}',1,1801811180.2729993);
INSERT INTO "session_router_records" VALUES('http://released.invalid sesn_b162c2fd022975d2d86dbf11','result','sevt_b162c2fd020361522cc0f859','68335b5b3aa8e178c3da9a2549155e297bae0110b95612b3494c37a3fedabc47','56fe9e961e4e8c0ec6d3c542afcd5428',1799219189.6709909,0,'{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_b162c2fd020361522cc0f859","content":[{"type":"text","text":"Charged B2 in Київ"}]}',0,1830755179.6730027);
INSERT INTO "session_router_records" VALUES('http://released.invalid sesn_b162c2fd022975d2d86dbf11','key','1ca5ba56088a25bcb5ea595f624f3f011bc61291379cd17b2373edba6f212f4f','','36db6adfb560d384ceed13067f0126a0',1799219189.6719968,0,'{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"sevt_b162c2fd020361522cc0f859","content":[{"type":"text","text":"Charged B2 in Київ"}]},"input":"68335b5b3aa8e178c3da9a2549155e297bae0110b95612b3494c37a3fedabc47"}',0,1830755179.6730027);
INSERT INTO "session_router_records" VALUES('conversation ticket-42','result','toolu_b162c2fd02df26f566faf989','020166e45f71528d27102eeca80d83188cfdaddc8c54efdb29ce246f1a70ae4e','a956ac21225c01f7dc61ef9aa4dea0b1',1799219195.3089809,0,NULL,1,1801811185.3159814);
INSERT INTO "session_router_records" VALUES('conversation ticket-42','key','51c20a9c0b9ae59cc48116ae82bf3feabba1a4904b0f6df1f6cbcc6a958ffe28','','91efd2593b044cf54c4e82ede2ee6b9b',1799219195.3099868,0,'{"result":{"type":"user.custom_tool_result","custom_tool_use_id":"toolu_b162c2fd02df26f566faf989","content":[{"type":"text","text":"Charged C3 in Київ"}]},"input":"020166e45f71528d27102eeca80d83188cfdaddc8c54efdb29ce246f1a70ae4e"}',0,1830755185.3109927);
CREATE TABLE session_router_replicas (
                id TEXT PRIMARY KEY,
                service TEXT NOT NULL,
                lease_until DOUBLE PRECISION NOT NULL,
                willing_until DOUBLE PRECISION NOT NULL
            );
CREATE TABLE session_router_schema (version INTEGER NOT NULL);
INSERT INTO "session_router_schema" VALUES(1);
CREATE TABLE session_router_seen (service TEXT NOT NULL, session TEXT NOT NULL, names TEXT NOT NULL);
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd020a5d2f6baa9455','cdce8d4fd13e1a5d bbea4503115e98b7 be557c37e0d47db2 f2d6f5de32641a57');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd0237ebdce87a1613','5d4b410734a269c4 ef3c77dd9adc0860 f12976c1d4c0a9db 0bdc2fe7c0415941 96af78c739edce50');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd02259f43e6f4590b','a0d8d2355ee17388 d3d4fe429bc454f5 f66fe907abf45b1b a77d642ffa83b638 9680849e5580afff');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd023458a7e9bb17bc','4315e73287d4e02b 0cd3bf2c9b9a0472 4f769286c30aaa77 8e007f0c6e87dc62');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd02d71037b83e90ec','2ebea001edaacc62 b1d80651ec96a4d3 e80375bd28018d0f ac048253a250608d 11e767b77adf0af4 f023d20a28acdffb 5b9ef6d829f91463');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd0238c1969148624f','01ba8f1289293d1b 1cbd6094b8ca49ee 451bf1dda0c33134 9ad21d64b318d801 b8c1483b56e25852 d6127c2d129db84f');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd027d41e6eece328b','cc5fa3714a7ea619 ca613030b4bc1fd4 23381297eceae914 a2f8e9ffaca5fcc1 cb1f221992cff7e4');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd027d41e6eece328b','ad84d8b9e9f1120b ff1d0f9108f27549 6008e70177595282 903338c0f81f4aba 9599dbb5df54fdfb f407bef983a7c290 f3e1326b24c2a0fb fb66d1c5117ae5e4 1bf0fb5e7aeff221 ba19a83068680bf9 f50f0d1a065a8e90 afc048ccd21f69cb ae5a8fca24588f6a e83d10c6b96df150 ecc47774d3a4252a 8ee9b240248f34a0 715a1fee5aa1e002 5c9734319b32d104 0027342355316cc5 b363568aff44a4cf');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd027d41e6eece328b','eee15f845f04da8e 5f3a069933f75a01 9f55a56d87cf9028 ed2bb00a69834694 70bdfecee12f8c0c 400bb56bbd876694 8c3aaaa7e1803506');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd027aaf0e1fb797fa','0ff1fe7f1b354af6 4adc71f6441fbbc7 475f3c0305c1a708 317ba47a5e95bd76 18b786f1d5a25090');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd0298b33c0a14b90a','86ebad24b1c02676 b6fee819da0e10c0 ae175b4eebb73f6f 41ec4abafd2784fc dc5d9f0d09a22007 ad30f38901137293');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd022975d2d86dbf11','b1a8dbac635da61a 8b2c596679b59605 7d6700bc3dd7a34b 59f40a84280724fc 01a811664b020f04');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd020a5d2f6baa9455','edba5c06feb5c049');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd0237ebdce87a1613','2f7171ea2ccaa328');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd02259f43e6f4590b','d20d959edf6c8838');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd023458a7e9bb17bc','6a4d65c54a4a6627');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd02d71037b83e90ec','23b17791cb6ccb75');
INSERT INTO "session_router_seen" VALUES('http://released.invalid shop','sesn_b162c2fd027d41e6eece328b','91f3c370f2a37a1e');
CREATE TABLE session_router_sessions (
                service TEXT NOT NULL,
                id TEXT NOT NULL,
                state TEXT NOT NULL DEFAULT 'live',
                owner TEXT,
                epoch BIGINT NOT NULL DEFAULT 0,
                asked BIGINT NOT NULL DEFAULT 1,
                noticed BIGINT NOT NULL DEFAULT 0,
                served BIGINT NOT NULL DEFAULT 0,
                verdict TEXT,
                marker TEXT NOT NULL DEFAULT '',
                changed_at DOUBLE PRECISION NOT NULL DEFAULT 0,
                PRIMARY KEY (service, id)
            );
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd020a5d2f6baa9455','parked',NULL,1,1,1,1,'{"kind": "Refused", "category": "bio", "explanation": "No", "text": "refused", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}','541b80b92960999b',1799219185.2569997);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd0237ebdce87a1613','parked',NULL,1,1,1,1,'{"kind": "Failed", "error": {"content_index": null, "credential_id": null, "event_id": null, "mcp_server_name": null, "message": "Overloaded", "repository_url": null, "retry_status": {"type": "exhausted"}, "type": "model_overloaded_error", "vault_id": null}, "stop_reason": "retries_exhausted", "text": "failed", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}','598946a7b0ec88bb',1799219185.269995);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd02259f43e6f4590b','parked',NULL,1,1,1,1,'{"kind": "Interrupted", "text": "interrupted", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}','c9e08dc6a30ff654',1799219185.269995);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd023458a7e9bb17bc','parked',NULL,1,1,1,1,'{"kind": "BudgetReached", "text": "budget_reached", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}','6b47718a616b0bee',1799219185.269995);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd02d71037b83e90ec','parked',NULL,1,1,1,1,'{"kind": "Unsatisfied", "explanation": "Short", "result": "failed", "text": "unsatisfied", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}','7ec24bae1cecca42',1799219185.269995);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd0238c1969148624f','ended',NULL,1,1,1,1,'{"kind": "Terminated", "error": null, "reason": "terminated", "text": "terminated", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}','',1799219179.2699873);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd027d41e6eece328b','parked',NULL,1,2,2,2,'{"kind": "Done", "text": "parked", "usage": {"active_seconds": 2.0, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 7, "list_cost": {"amount": "3", "currency": "USD"}, "output_tokens": 5}}','0b327e4d9ddc74f1',1799219185.269995);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd027aaf0e1fb797fa','live',NULL,1,1,1,1,NULL,'',1799219185.281019);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd0298b33c0a14b90a','live',NULL,1,2,2,1,'{"kind": "Blocked", "calls": [{"evaluation": null, "id": "sevt_b162c2fd02786016bb4a06cb", "idempotency_key": "sevt_b162c2fd02786016bb4a06cb", "input": {"size": 1}, "kind": "custom", "malformed": false, "name": "unregistered", "permission": "allow", "server": null, "thread_id": ""}], "text": "queued_message", "usage": {"active_seconds": null, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "input_tokens": 0, "list_cost": {"amount": "0", "currency": "USD"}, "output_tokens": 0}}','',1799219185.281019);
INSERT INTO "session_router_sessions" VALUES('http://released.invalid shop','sesn_b162c2fd022975d2d86dbf11','live',NULL,1,1,1,1,NULL,'',1799219185.281019);
CREATE INDEX session_router_records_expiry ON session_router_records (expires_at);
CREATE INDEX session_router_records_scope ON session_router_records (scope, expires_at);
CREATE INDEX session_router_sessions_live ON session_router_sessions (service, owner) WHERE state = 'live';
CREATE INDEX session_router_sessions_owned ON session_router_sessions (owner) WHERE owner IS NOT NULL;
CREATE INDEX session_router_sessions_news ON session_router_sessions (owner) WHERE noticed < asked;
CREATE INDEX session_router_letters_session ON session_router_letters (service, session);
CREATE INDEX session_router_letters_open ON session_router_letters (service, session) WHERE (body IS NOT NULL OR awaited = 1 OR refusal IS NOT NULL);
CREATE INDEX session_router_seen_session ON session_router_seen (service, session);
CREATE INDEX session_router_approvals_state ON session_router_approvals (state, inbox);
CREATE INDEX session_router_approvals_origin ON session_router_approvals (origin, fingerprint);
CREATE INDEX session_router_approvals_age ON session_router_approvals (settled_at);
COMMIT;
