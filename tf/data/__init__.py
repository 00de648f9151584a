"""The steps from a corpus to batches. data_utils.py calls them in this order.

Find      corpus_paths, find_files, split_names, corpus_files
Read      readers/, documents, read_corpus, decoded_text
Split     splits, blocks, hold_out (why a line is held out), copies, overlap, shingles
Tokenize  tokenize_standard, tokenize_custom, draft_ids, corpus_info
Store     store, prepared_ids, id_settings, record_files, tfrecord
Batch     id_files, batches

Which ids a command means    request, model_text, changed_text
What the user is shown       summary, corpus_log, write_splits
Other ways in                saved_documents (Python), whole_text (`eval --input`),
                             scored_input (`score`), download (getdata.sh)
"""
