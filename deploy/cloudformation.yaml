AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket, queue, Glue database, Glue job, roles and Athena workgroup of a Lakehouse deployment.

Parameters:
  Namespace:
    Type: String
    Default: lakehouse
    AllowedPattern: "[a-z_][a-z0-9_]*"
  SourceDatabase:
    Type: String
    Default: ""
    AllowedPattern: "[a-z0-9_]*"
    Description: The name under `databases:`, or what several names start with. Empty if there are only `tables:`.
  Schedule:
    Type: String
    Default: ""
    AllowedPattern: "(cron\\(.+\\))?"
    Description: When the job runs by itself, such as cron(0/15 * * * ? *). Empty if Dagster starts it.
  Workers:
    Type: Number
    Default: 2
    MinValue: 2
    Description: The job's G.1X workers, the driver among them.
  Wheel:
    Type: String
    Default: lakehouse-0.1.0-py3-none-any.whl
    Description: The name of the wheel that `lakehouse bundle` wrote.
  Secret:
    Type: String
    Default: ""
    Description: The ARN of a secret in Secrets Manager, whose keys become the job's environment variables.
  Connection:
    Type: String
    Default: ""
    Description: The name of a Glue network connection, through which the job reaches a database's `url`.
  RunsOn:
    Type: String
    Default: ec2.amazonaws.com
    AllowedValues: [ec2.amazonaws.com, ecs-tasks.amazonaws.com]
    Description: The service that runs Dagster.
  GlueOptimizer:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Whether Glue's table optimizer may compact tables with the pipeline's role.

Conditions:
  HasSourceDatabase: !Not [!Equals [!Ref SourceDatabase, ""]]
  IsScheduled: !Not [!Equals [!Ref Schedule, ""]]
  HasSecret: !Not [!Equals [!Ref Secret, ""]]
  HasConnection: !Not [!Equals [!Ref Connection, ""]]
  UsesOptimizer: !Equals [!Ref GlueOptimizer, "true"]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DependsOn: QueuePolicy  # S3 sends a test message when the notification is set
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - {Id: abandoned-uploads, Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 3}}
          - {Id: query-results, Status: Enabled, Prefix: athena/, ExpirationInDays: 7}
          - {Id: job-messages, Status: Enabled, Prefix: job/.lakehouse/runs/, ExpirationInDays: 7}
      NotificationConfiguration:
        QueueConfigurations:
          - Event: s3:ObjectCreated:*
            Queue: !GetAtt Queue.Arn
            Filter: {S3Key: {Rules: [{Name: prefix, Value: dms/}]}}

  Queue:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      MessageRetentionPeriod: 86400  # the sensor's sweep finds whatever a lost message was about
      SqsManagedSseEnabled: true

  QueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref Queue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: s3.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt Queue.Arn
            # Naming the bucket would make each of the two wait for the other.
            Condition: {StringEquals: {"aws:SourceAccount": !Ref AWS::AccountId}}

  Database:
    Type: AWS::Glue::Database
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      CatalogId: !Ref AWS::AccountId
      DatabaseInput:
        Name: !Ref Namespace
        LocationUri: !Sub s3://${Bucket}/warehouse/${Namespace}

  Workgroup:
    Type: AWS::Athena::WorkGroup
    Properties:
      Name: !Ref Namespace
      WorkGroupConfiguration:
        EnforceWorkGroupConfiguration: true
        EngineVersion: {SelectedEngineVersion: Athena engine version 3}
        ResultConfiguration:
          OutputLocation: !Sub s3://${Bucket}/athena/

  Job:
    Type: AWS::Glue::Job
    Properties:
      Name: !Ref Namespace
      Role: !GetAtt JobRole.Arn
      GlueVersion: "6.0"
      WorkerType: G.1X
      NumberOfWorkers: !Ref Workers
      Connections: !If [HasConnection, {Connections: [!Ref Connection]}, !Ref AWS::NoValue]
      Timeout: 360
      MaxRetries: 0  # the next run goes on from what this one committed
      ExecutionProperty:
        MaxConcurrentRuns: !If [IsScheduled, 1, 8]
      Command:
        Name: glueetl
        PythonVersion: "3"
        ScriptLocation: !Sub s3://${Bucket}/job/job.py
      DefaultArguments:
        --datalake-formats: iceberg
        --conf: spark.sql.extensions=org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions
        --additional-python-modules: !Sub s3://${Bucket}/job/${Wheel}
        --job-bookmark-option: job-bookmark-disable
        --config: !Sub s3://${Bucket}/job/lakehouse.yaml
        --secret: !If [HasSecret, !Ref Secret, !Ref AWS::NoValue]

  Trigger:
    Type: AWS::Glue::Trigger
    Condition: IsScheduled
    Properties:
      Name: !Ref Namespace
      Type: SCHEDULED
      Schedule: !Ref Schedule
      StartOnCreation: true
      Actions: [{JobName: !Ref Job}]

  # What a sync, its upkeep and its checks do, wherever they run.
  SyncPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation, s3:ListBucketMultipartUploads]
            Resource: !GetAtt Bucket.Arn
          - Effect: Allow
            Action: s3:GetObject
            Resource: [!Sub "${Bucket.Arn}/dms/*", !Sub "${Bucket.Arn}/job/*"]
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload, s3:ListMultipartUploadParts]
            Resource: [!Sub "${Bucket.Arn}/warehouse/*", !Sub "${Bucket.Arn}/job/.lakehouse/*"]
          - Effect: Allow
            Action:
              - glue:GetDatabase
              - glue:GetDatabases
              - glue:CreateDatabase
              - glue:GetTable
              - glue:GetTables
              - glue:CreateTable
              - glue:UpdateTable
            Resource:
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${Namespace}
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${Namespace}/*
              - !If
                - HasSourceDatabase
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${SourceDatabase}*
                - !Ref AWS::NoValue
              - !If
                - HasSourceDatabase
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${SourceDatabase}*/*
                - !Ref AWS::NoValue
              - !If
                - HasSourceDatabase
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${Namespace}_${SourceDatabase}*
                - !Ref AWS::NoValue
              - !If
                - HasSourceDatabase
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${Namespace}_${SourceDatabase}*/*
                - !Ref AWS::NoValue
          - Effect: Allow
            Action: glue:GetResourcePolicy
            Resource: !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
          - Effect: Allow
            Action:
              - lakeformation:GetDataAccess
              # The no_drift check:
              - lakeformation:GetDataLakeSettings
              - lakeformation:GetResourceLFTags
              - lakeformation:ListLFTags
              - lakeformation:ListPermissions
              - lakeformation:ListResources
            Resource: "*"  # the only resource that these actions take

  JobRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: sts:AssumeRole
            Principal: {Service: glue.amazonaws.com}
      ManagedPolicyArns: [!Ref SyncPolicy]
      Policies:
        - PolicyName: job
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:PutLogEvents]
                Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws-glue/*
              - !If
                - HasConnection
                - Effect: Allow
                  Action:
                    - glue:GetConnection
                    - glue:GetConnections
                    - ec2:CreateNetworkInterface
                    - ec2:CreateTags
                    - ec2:DeleteNetworkInterface
                    - ec2:Describe*
                  Resource: "*"
                - !Ref AWS::NoValue
              - !If
                - HasSecret
                - {Effect: Allow, Action: "secretsmanager:GetSecretValue", Resource: !Ref Secret}
                - !Ref AWS::NoValue

  PipelineRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: sts:AssumeRole
            Principal:
              Service: [!Ref RunsOn, !If [UsesOptimizer, glue.amazonaws.com, !Ref AWS::NoValue]]
      ManagedPolicyArns: [!Ref SyncPolicy]
      Policies:
        - PolicyName: pipeline
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [glue:StartJobRun, glue:GetJobRun, glue:BatchStopJobRun]
                Resource: !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:job/${Job}
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage]
                Resource: !GetAtt Queue.Arn
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:AbortMultipartUpload, s3:ListMultipartUploadParts]
                Resource: !Sub ${Bucket.Arn}/athena/*
              - Effect: Allow
                Action: [athena:StartQueryExecution, athena:GetQueryExecution, athena:GetQueryResults, athena:StopQueryExecution]
                Resource: !Sub arn:${AWS::Partition}:athena:${AWS::Region}:${AWS::AccountId}:workgroup/${Workgroup}

  OptimizerAccess:
    Type: AWS::IAM::ManagedPolicy
    Condition: UsesOptimizer
    Properties:
      Roles: [!Ref PipelineRole, !Ref JobRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [glue:GetTableOptimizer, glue:CreateTableOptimizer, glue:UpdateTableOptimizer]
            Resource:
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${Namespace}
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${Namespace}/*
              - !If
                - HasSourceDatabase
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${SourceDatabase}*
                - !Ref AWS::NoValue
              - !If
                - HasSourceDatabase
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${SourceDatabase}*/*
                - !Ref AWS::NoValue
          - Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt PipelineRole.Arn
          - Effect: Allow
            Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:PutLogEvents]
            Resource: !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws-glue/iceberg-compaction/logs:*

  InstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref PipelineRole]

Outputs:
  Bucket: {Value: !Ref Bucket}
  Warehouse: {Value: !Sub "s3://${Bucket}/warehouse"}
  Landing: {Value: !Sub "s3://${Bucket}/dms"}
  QueueUrl: {Value: !Ref Queue}
  JobRole: {Value: !GetAtt JobRole.Arn}
  PipelineRole: {Value: !GetAtt PipelineRole.Arn}
  InstanceProfile: {Value: !Ref InstanceProfile}
