AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket, Glue database, role and Athena workgroup of a Lakehouse deployment.

Parameters:
  Namespace:
    Type: String
    Default: lakehouse
    AllowedPattern: "[a-z_][a-z0-9_]*"
  RunsOn:
    Type: String
    Default: ec2.amazonaws.com
    AllowedValues: [ec2.amazonaws.com, ecs-tasks.amazonaws.com]
    Description: The service that runs Dagster and Spark.
  GlueOptimizer:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Whether Glue's table optimizer may compact tables with the pipeline's role.

Conditions:
  UsesOptimizer: !Equals [!Ref GlueOptimizer, "true"]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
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
      Policies:
        - PolicyName: pipeline
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:ListBucket, s3:GetBucketLocation, s3:ListBucketMultipartUploads]
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub ${Bucket.Arn}/dms/*
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload, s3:ListMultipartUploadParts]
                Resource: [!Sub "${Bucket.Arn}/warehouse/*", !Sub "${Bucket.Arn}/athena/*"]
              - Effect: Allow
                Action: [glue:GetDatabase, glue:GetTable, glue:GetTables, glue:CreateTable, glue:UpdateTable]
                Resource:
                  - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
                  - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${Database}
                  - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${Database}/*
              - Effect: Allow
                Action: [athena:StartQueryExecution, athena:GetQueryExecution, athena:GetQueryResults, athena:StopQueryExecution]
                Resource: !Sub arn:${AWS::Partition}:athena:${AWS::Region}:${AWS::AccountId}:workgroup/${Workgroup}
              - Effect: Allow
                Action: lakeformation:GetDataAccess
                Resource: "*"  # the only resource that this action takes

  OptimizerPolicy:
    Type: AWS::IAM::RolePolicy
    Condition: UsesOptimizer
    Properties:
      RoleName: !Ref PipelineRole
      PolicyName: optimizer
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [glue:GetTableOptimizer, glue:CreateTableOptimizer, glue:UpdateTableOptimizer]
            Resource:
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${Database}
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${Database}/*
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
  Warehouse: {Value: !Sub "s3://${Bucket}/warehouse"}
  Landing: {Value: !Sub "s3://${Bucket}/dms"}
  PipelineRole: {Value: !GetAtt PipelineRole.Arn}
  InstanceProfile: {Value: !Ref InstanceProfile}
